"""One module for each command, without Prefect and without a terminal."""
