"""Writing tags in the formats that other tools read."""
