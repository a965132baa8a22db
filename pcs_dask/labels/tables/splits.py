"""The columns of a table that give splits."""

import re
import string

import numpy as np

from pcs_dask.labels.tables.model import Column, Table, is_label_name, normalize_name
from pcs_dask.labels.tables.values import is_indicator_column, is_placeholder, parse_indicators
from pcs_dask.sources.directory_names import HELD_OUT_SPLITS, SPLIT_OF_WORD, unify_splits

SPLIT_NAME = re.compile("(data|dataset|image|traintest|eval)?split(name)?|set|subset|partition")
FLAG_NAME = re.compile("(?:is|in|for)(train|test|val)(?:ing|id|idation)?(?:image|set)?|(test|val)(?:idation)?")
SAMPLE_ROWS = 100


def extract_splits(table: Table, label_column: str | None) -> tuple[Column | None, list[str]]:
    """Return each row's split, or an empty string, and the names of the columns that gave them."""
    table = table.drop_columns(table.find_column(label_column) if label_column else None)
    has_class_column = bool(label_column) or any(map(is_label_name, table.columns))
    # In a table of indicators, `split` and `set` may be concepts.
    named = [n for n in table.match_columns(SPLIT_NAME) if has_class_column or not _has_indicators(table.columns[n])]
    if names := named or [name for name, cells in table.columns.items() if _holds_split_names(name, cells)]:
        cells = table.columns[names[0]]
        cleaned = {cell: _clean_split(cell) for cell in set(cells)}
        unified = unify_splits(cleaned.values())
        return list(map({cell: unified[split] for cell, split in cleaned.items()}.__getitem__, cells)), names[:1]
    if flags := [name for name in table.match_columns(FLAG_NAME) if _has_indicators(table.columns[name])]:
        return _combine_flags(table, flags), flags
    return None, []


def _clean_split(cell: str) -> str:
    return "" if is_placeholder(cell) else cell.lower().strip(string.punctuation + string.whitespace)


def _has_indicators(cells: Column) -> bool:
    return any(cells) and is_indicator_column(cells)


def _holds_split_names(name: str, cells: Column) -> bool:
    """Whether a column of any name, such as `data set` or `usage`, has only training and held-out splits."""

    def list_splits(sample: Column) -> set[str]:
        return {SPLIT_OF_WORD.get(split, split) for split in map(_clean_split, set(sample))} - {""}

    known = {"train", "trainval", "dev", "eval", "holdout", "publictest", "privatetest", *HELD_OUT_SPLITS}
    if is_label_name(name) or not list_splits(cells[:SAMPLE_ROWS]) <= known:
        return False
    splits = list_splits(cells)
    return splits <= known and (len(splits) > 1 or (bool(splits) and normalize_name(name) == "dataset"))


def _combine_flags(table: Table, names: list[str]) -> Column:
    """A row trains unless a flag such as `is_valid` holds it out, or `is_train` is false."""
    flags = {}
    for name in names:
        match = FLAG_NAME.fullmatch(normalize_name(name))
        assert match
        flags[match[1] or match[2]] = parse_indicators(table.columns[name]) == 1
    splits = np.where(flags.pop("train", np.ones(len(table), bool)), "train", "" if flags else "test")
    for split, mask in flags.items():
        splits[mask] = split
    return list(map(str, splits.tolist()))
