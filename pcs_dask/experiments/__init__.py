"""The papers' experiments, beside baselines from other libraries."""
