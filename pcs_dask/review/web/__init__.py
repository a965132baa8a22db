"""The review page: its server, its JSON interface and its static files."""
