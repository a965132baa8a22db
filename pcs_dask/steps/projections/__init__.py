"""Steps that make vectors smaller."""
