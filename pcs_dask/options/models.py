"""Which model becomes current, and how its scores become tags."""

from dataclasses import dataclass

from pcs_dask.options.base import Fraction, Options


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    concepts: str | None = None
    """Concepts to tag by name: a file with one name a line, optionally followed by ": a description"; or "none"."""
    exclusive: bool | None = None
    """Every row has exactly one concept, so its best concept is always its tag."""
    accept_model: bool = False
    """Promote the candidate model even if validation rejects it. This is never remembered."""


@dataclass(frozen=True, kw_only=True)
class Tagging(Options):
    min_probability: Fraction | None = None
    """Give no tag whose calibrated probability is below this."""
