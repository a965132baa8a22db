"""Partitioned outputs: stores, tag tables, and the journal that both keep."""
