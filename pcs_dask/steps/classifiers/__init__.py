"""Steps that turn vectors into concept scores."""
