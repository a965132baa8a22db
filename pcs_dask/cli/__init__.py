"""The command line: parse, show progress, print the result."""
