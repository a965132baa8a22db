"""The values of single cells: yes, no, and the placeholders for a missing value."""

import re
import unicodedata
from collections.abc import Collection

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.errors import InputError
from pcs_dask.labels.model import fold
from pcs_dask.labels.tables.model import NULL, Column
from pcs_dask.options.labels import LabelOptions

EMPTY, MISSING, OTHER = 2, 3, 4
"""What an indicator cell holds, if not 1, 0 or -1."""
PLACEHOLDER = re.compile(
    r"[(<\[]?(na|nan|nat|n/a|n\.a\.?|null|none|nil|undefined|unknown|unlabell?ed|unsorted|blank\)|empty\)|tbd|todo)[)>\]]?"
    r"|#(n/a|null!|ref!|value!|name\?|div/0!)|\\n|[?.\u2013\u2014-]+"
)
INDICATORS = (
    dict.fromkeys(["1", "+1", "true", "t", "yes", "y", "x", "\N{CHECK MARK}", "\N{HEAVY CHECK MARK}"], 1)
    | dict.fromkeys(["0", "-0", "false", "f", "no", "n"], 0)
    | dict.fromkeys(["", "-", "nan", NULL.lower()], EMPTY)
    | {"-1": -1}
)


def parse_indicators(column: Column) -> Array:
    """Read each cell as 1, 0, -1, EMPTY, MISSING or OTHER."""
    if all(column) and len(text := "".join(column)) == len(column) and text.isascii():
        table = np.zeros(128, np.int8)
        characters = np.frombuffer(text.encode(), np.uint8)
        present = np.flatnonzero(np.bincount(characters))
        table[present] = [_parse_indicator(chr(code)) for code in present]
        return table[characters]
    codes = {cell: _parse_indicator(cell) for cell in set(column)}
    return np.fromiter(map(codes.__getitem__, column), np.int8, len(column))


def is_indicator_column(column: Column) -> bool:
    """Whether every cell is a yes, a no or missing. It stops at the first that is not."""
    return all(_parse_indicator(cell) != OTHER for cell in column[:100]) and OTHER not in parse_indicators(column)


def convert_to_signs(indicators: Array, origin: object, options: LabelOptions, empty_may_be_no: bool) -> Array:
    """With `empty_may_be_no`, an empty cell is a no in a table that has no 0 or -1, as beside check marks."""
    negatives = [code for code in (0, -1) if code in indicators]
    if len(negatives) > 1 and options.negative_value is None:
        raise InputError(
            f"{origin} holds 1, 0 and -1, so either 0 or -1 may mean no. Pass --negative-value 0 if -1 means "
            "unsure, as in CheXpert, or --negative-value -1 if 0 means unknown, as in VOC."
        )
    if len(negatives) > 1 or (negatives == [-1] and options.negative_value == 0):
        negatives = [options.negative_value or 0]
    is_negative = indicators == (negatives or [EMPTY if empty_may_be_no else OTHER])[0]
    return np.asarray((indicators == 1).astype(np.int8) - is_negative)


def is_placeholder(text: str) -> bool:
    return len(text) < 20 and bool(PLACEHOLDER.fullmatch(text.lower()))


def find_missing_values(labels: Collection[str], origin: object, options: LabelOptions) -> set[str]:
    """Return those of the distinct `labels` that stand for a missing value."""
    if options.missing_values is not None:
        given = {fold(value.strip()) for value in options.missing_values.split(",")}
        return {label for label in labels if fold(label) in given or label == NULL}
    missing = set(filter(is_placeholder, labels))
    if "-1" not in labels or "0" not in labels:
        return missing
    if len(labels) - len(missing) == 3 and "1" in labels:
        raise InputError(
            f"{origin} holds the labels 1, 0 and -1. Pass --missing-values -1 if -1 means unknown, "
            'or --missing-values "" if it is a class.'
        )
    return missing | {"-1"}  # Among classes that count from 0, as in scikit-learn and Hugging Face.


def _parse_indicator(cell: str) -> int:
    if len(cell) > 40:
        return OTHER
    text = re.sub(
        r"(?<=\d)([.,]0*)?(e[+-]?0+)?$", "", unicodedata.normalize("NFKC", cell).lower().replace("\N{MINUS SIGN}", "-")
    )
    return INDICATORS.get(text, MISSING if is_placeholder(text) else OTHER)
