"""Where tasks run, and the three operations that commands are made of."""
