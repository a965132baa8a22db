"""The file of `--concepts`: one name a line, optionally followed by `: a description`."""

import re
import unicodedata

from pcs_dask.errors import InputError
from pcs_dask.labels.model import fold
from pcs_dask.sources.text_files import read_text
from pcs_dask.storage.location import Location

MAX_NAMED_CONCEPTS = 4096
MAX_LINE_LENGTH = 500

FORMAT_HINT = "Write one name a line, optionally followed by `: a description`."
_COMMENT = re.compile(r"#+(\s|$)")
_LIST_MARKER = re.compile(r"^[-*•]\s+")
_SEPARATOR = re.compile(r"[:\N{FULLWIDTH COLON}](?!\d)|(?<!\d):")
"""A colon, unless it stands between digits as in 16:9."""
_INVISIBLE = re.compile(r"[\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{BYTE ORDER MARK}\N{SOFT HYPHEN}\x00\x1a]")


def read_concept_names(location: Location) -> dict[str, str]:
    """Return each name's description, which may be empty, in the file's order."""
    descriptions: dict[str, str] = {}
    line_numbers: dict[str, int] = {}
    for number, line in enumerate(read_text(location).splitlines(), start=1):
        line = _INVISIBLE.sub("", line).strip()
        if not line or _COMMENT.match(line):
            continue
        name, description = _parse_line(line, f"line {number} of {location}")
        if (first_number := line_numbers.setdefault(fold(name), number)) != number:
            raise InputError(
                f"lines {first_number} and {number} of {location} both name {name!r}. Remove or rename one."
            )
        descriptions[name] = description
        if len(descriptions) > MAX_NAMED_CONCEPTS:
            raise InputError(f"{location} has over {MAX_NAMED_CONCEPTS:,} concepts, which is the limit. Remove some.")
    if not descriptions:
        raise InputError(f"{location} names no concept. {FORMAT_HINT}")
    (name, description), *others = descriptions.items()
    if "," in name and not (description or others):
        raise InputError(f"the only line of {location}, {name!r}, looks like a list. {FORMAT_HINT}")
    return descriptions


def _parse_line(line: str, origin: str) -> tuple[str, str]:
    if len(line) > MAX_LINE_LENGTH:
        raise InputError(f"{origin} has {len(line):,} characters; the limit is {MAX_LINE_LENGTH}. {FORMAT_HINT}")
    if len(line) > 1 and line[0] == line[-1] == '"':  # A spreadsheet quotes a cell that contains a comma.
        line = line[1:-1].replace('""', '"')
    name, description = [*_SEPARATOR.split(_LIST_MARKER.sub("", line), maxsplit=1), ""][:2]
    if match := re.search(r"[;\x00-\x1f\x7f-\x9f]", name.strip()):
        raise InputError(f"{origin} has {match[0]!r} in the name {name.strip()!r}. {FORMAT_HINT}")
    if not (name := _normalise_text(name)):
        raise InputError(f"{origin} has no name before its colon. {FORMAT_HINT}")
    return name, _normalise_text(description)


def _normalise_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())
