"""How label files are read."""

from dataclasses import dataclass
from typing import Literal

from pcs_dask.options.base import Options


@dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    labels: list[str] | None = None
    """Labels and splits: a table, annotation files, class directories, or "none". Later files correct earlier ones."""
    id_column: str | None = None
    """The table's column of ids."""
    label_column: str | None = None
    """The table's column of labels or tags, or its columns of yes and no, as in cat,dog or cat..zebra."""
    sheet: str | None = None
    """The sheet to read, where a workbook holds several."""
    tag_separator: str | None = None
    """What separates the tags in a cell: a character, "space", or "none"."""
    negative_value: Literal[0, -1] | None = None
    """Which value means no in a table that holds both 0 and -1. The other means unknown."""
    label_threshold: float | None = None
    """The lowest value in a column of confidences that means yes."""
    missing_values: str | None = None
    """The labels that mean unknown, joined by commas, in place of NaN, None, N/A and the like; or "" for none."""
    allow_rare_concepts: bool | None = None
    """Accept a table that has about as many concepts as rows."""
    encoding: str | None = None
    """The table's text encoding, such as cp1252, if it is not Unicode."""
