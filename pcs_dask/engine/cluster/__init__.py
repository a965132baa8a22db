"""Dask clusters: starting or reaching one, running tasks on it, and recovering its stalled workers."""
