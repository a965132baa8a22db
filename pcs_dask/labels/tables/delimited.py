"""From text with delimiters or spaces between its columns to a grid of cells."""

import csv
import io
import re
from collections import Counter
from itertools import islice

from pcs_dask.errors import InputError
from pcs_dask.labels.tables.model import Grid, Row, is_image_name, is_number
from pcs_dask.sources.images.decoding import EXTENSIONS
from pcs_dask.storage.location import Location

DELIMITERS = "\t,;|"
PREVIEW_ROWS = 200
MAX_CELL_CHARACTERS = 2**24
"""An annotation tool puts all of an image's outlines into one cell."""
FENCE = re.compile(r"```(?<![^\r\n]```)\w*[ \t]*(?![^\r\n])")
"""A line that opens or closes a Markdown code block, as around a table that was pasted from a chat."""
SPACED_IMAGE = re.compile(rf'([^\t,;|"]*?(?:{"|".join(map(re.escape, EXTENSIONS))})) +([^\s,;|].*)', re.IGNORECASE)
SPACED_ID = re.compile(r'([^\s,;|"]+) +([^\t,;|"]+)')


def read_delimited(location: Location, text: str) -> Grid:
    text = FENCE.sub("", text)
    preview = list(islice((line for line in io.StringIO(text, newline="") if line.strip()), PREVIEW_ROWS))
    if 2 * sum(_is_spaced_entry(line.strip()) for line in preview) >= len(preview) > 0:
        rows = _split_at_spaces([line.strip() for line in text.splitlines()])
    else:
        rows = _split_at_delimiter(location, text, _choose_delimiter(preview))
    if rows and "".join(rows[0]).lower().startswith("sep="):  # Excel's hint, which is not a row.
        rows[0] = ()
    if not (grid := Grid.from_rows(location, rows)).rows:
        raise InputError(f"{location} is empty.")
    return grid


def _split_at_delimiter(location: Location, text: str, delimiter: str) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [tuple(map(str.strip, row)) for row in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of {location} is not valid CSV: {error}.") from None


def _choose_delimiter(lines: list[str]) -> str:
    """Choose the delimiter that splits the most lines, a header included, into one same number of cells."""

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        try:
            widths = [len(row) for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
        except csv.Error:
            return 0, 0
        counts = Counter(width for width in widths if width > 1)
        return counts.total(), max(counts.values(), default=0)

    return max(DELIMITERS, key=score_delimiter)


def _is_spaced_entry(line: str) -> bool:
    """Whether the line is an id, a space and labels. `golden retriever` is not: it has no file name or number."""
    if match := SPACED_IMAGE.fullmatch(line):
        return True
    match = SPACED_ID.fullmatch(line)
    if not match or is_image_name(line):
        return False
    return match[1].isdecimal() or "/" in match[1] or all(map(is_number, match[2].split()))


def _split_at_spaces(lines: list[str]) -> list[Row]:
    """Split lists such as ImageNet's and CelebA's. Without a header for each value, the labels stay in one cell."""
    start = next(index for index, line in enumerate(lines) if line[:1] != "#" and _is_spaced_entry(line))
    entries = [_split_entry(line) for line in lines[start:]]
    header = next((line.split() for line in reversed(lines[:start]) if line and line[0] != "#"), [])
    value_counts = {len(entry[1].split()) for entry in entries if len(entry) > 1}
    if len(header) > 1 and value_counts == {len(header)}:
        header = ["id", *header]  # CelebA names only the attributes.
    is_numeric = all(is_number(value) for entry in entries[:PREVIEW_ROWS] for value in " ".join(entry[1:]).split())
    if len(header) > 2 or (is_numeric and len(value_counts) == 1 and value_counts != {1}):
        entries = [(*entry[:1], *" ".join(entry[1:]).split()) for entry in entries]
    above: list[Row] = [()] * (start - 1) + [tuple(header) if len(header) > 1 else ()]
    return above[:start] + entries


def _split_entry(line: str) -> Row:
    """A file name may hold spaces, so it runs up to its extension."""
    if line.startswith("#"):
        return ()
    match = SPACED_IMAGE.fullmatch(line)
    return match.groups() if match else (line,) if is_image_name(line) else tuple(line.split(maxsplit=1))
