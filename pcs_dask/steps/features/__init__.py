"""Steps that turn images into vectors."""
