"""Reading labels, and joining them to the rows of a source."""
