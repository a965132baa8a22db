"""Training, validating, evaluating and applying models."""
