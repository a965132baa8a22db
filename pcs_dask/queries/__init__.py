"""Questions to a store: the rows nearest to a query, and groups of duplicates."""
