"""Stores, models and tag tables: their formats, and writing them so that a crash loses nothing."""
