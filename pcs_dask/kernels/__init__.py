"""Arrays in, arrays out. Nothing here knows a path, a client or a logger."""
