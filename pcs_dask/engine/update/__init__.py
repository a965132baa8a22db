"""`update_output`: the one way in which rows are written."""
