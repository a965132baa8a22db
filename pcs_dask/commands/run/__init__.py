"""`run`: all the stages over one directory. `stages.execute_run` shows their order."""
