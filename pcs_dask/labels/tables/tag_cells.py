"""Splitting a column's cells into tags: at a separator, or as programs and databases print lists."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pcs_dask.errors import InputError
from pcs_dask.labels.tables.model import NULL, ONE_LABEL_NAME, TAG_LIST_NAME, format_cell, is_number, normalize_name
from pcs_dask.labels.tables.values import is_placeholder

LIST_CELL = re.compile(
    r"(?:array|tensor|list|frozenset)\(\[(.*)\][^\]]*\)|(?:c|list|set|\w*Array\w*|List)\((.*)\)|(?:ARRAY)?\[(.*)\]"
    r"|\{(.*)\}|\((\s*['\"].*|[\d\s]*,[\d\s,]*|)\)|(?:character|integer|numeric)\(0()\)",
    re.DOTALL,
)
"""Python, NumPy, PyTorch, R, Spark, DuckDB and PostgreSQL. The one group that matches holds the items."""
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
LIST_ITEM = re.compile(rf"np\.\w+\(({QUOTED}|[^()]*)\)|u?({QUOTED})|([^,\s][^,]*)", re.DOTALL)
OBJECT_KEY = re.compile(rf"\w*labels|taxonomy|name|(?!y$)(?:{ONE_LABEL_NAME.pattern})|{TAG_LIST_NAME.pattern}")
"""The keys under which a JSON object holds tags, such as Label Studio's `choices` and `rectanglelabels`.

Here `y` is a coordinate.
"""


def split_cells(
    cells: set[str], column_name: str, origin: str, separator: str | None, has_repeated_ids: bool
) -> tuple[dict[str, list[str]], bool]:
    """Return the tags of each distinct cell, and whether the cells are printed lists."""
    matches = {} if separator == "none" else {cell: match for cell in cells if (match := LIST_CELL.fullmatch(cell))}
    bodies = {cell: match[match.lastindex or 0].strip() for cell, match in matches.items()}
    if truncated := [cell for cell, body in bodies.items() if "..." in body.replace(",", " ").split()]:
        raise InputError(f"{origin} has a list that was truncated when it was printed: {truncated[0][:80]}")
    if any(re.search("""[,'"]""", body) for body in bodies.values()):
        tags = {cell: _parse_list(cell, bodies[cell], origin) if cell in bodies else [cell] for cell in cells}
    else:
        texts = {cell: bodies.get(cell, cell) for cell in cells}
        name = "tags" if bodies else normalize_name(column_name)
        labels = {text for text in texts.values() if text and not is_placeholder(text)}
        separator = separator or _choose_separator(labels, name, origin, has_repeated_ids)
        separator = {"space": None, "none": "\0"}.get(separator, separator)
        tags = {cell: text.split(separator) for cell, text in texts.items()}
    return {cell: [_clean_tag(tag) for tag in parts if tag.strip()] for cell, parts in tags.items()}, bool(bodies)


def _clean_tag(tag: str) -> str:
    tag = " ".join(tag.split())
    return re.sub(r"^(-?\d+)\.0*$", r"\1", tag) if "." in tag else tag


def _parse_list(cell: str, body: str, origin: str) -> list[str]:
    for parse in (json.loads, ast.literal_eval) if ":" in cell else (json.loads,):
        try:
            document = parse(cell)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
        # Python reads NumPy's ['a:1' 'b:2'] as one string, so only objects are taken from it.
        if parse is json.loads or re.match(rf"\[?\{{\s*({QUOTED})\s*:", cell):
            return list(_collect_tags(document, cell, origin))
    return [_unquote(match[match.lastindex or 0].strip()) for match in LIST_ITEM.finditer(body)]


def _unquote(item: str) -> str:
    if not re.fullmatch(QUOTED, item, re.DOTALL):
        return item
    if "\\" in item:
        with suppress(ValueError, SyntaxError):
            return str(ast.literal_eval(item))
    return item[1:-1]


def _collect_tags(document: Any, cell: str, origin: str) -> Iterator[str]:
    pending = [document]
    while pending:
        if isinstance(value := pending.pop(), list | tuple):
            pending += reversed(value)
        elif not isinstance(value, dict):
            yield NULL if value is None else format_cell(value)
        elif keys := [key for key in value if OBJECT_KEY.fullmatch(normalize_name(str(key)))]:
            # An object that has both a name and an id for its category means one tag.
            pending += [value[key] for key in [key for key in keys if not str(key).lower().endswith("id")] or keys]
        elif value:
            raise InputError(
                f"{origin} holds an object with no key such as 'labels' or 'choices': {cell[:80]}. "
                "Name another column with --label-column."
            )


def _choose_separator(cells: set[str], column_name: str, origin: str, has_repeated_ids: bool) -> str:
    """Return a character, "space" or "none". Where the cells leave doubt, ask."""
    advice = f"Pass --tag-separator to say how {origin} separates tags"
    text = "".join(cells)
    if len(used := [separator for separator in ";|,\n" if separator in text]) > 1:
        raise InputError(f"tags hold both {used[0]!r} and {used[1]!r}. {advice}.")
    is_list, is_one_label = bool(TAG_LIST_NAME.fullmatch(column_name)), bool(ONE_LABEL_NAME.fullmatch(column_name))
    if used in ([","], ["\n"]) and not is_list and not _are_combinations(cells, used[0]):
        example = min(cell for cell in cells if used[0] in cell)
        raise InputError(f"{example[:80]!r} may be one class or several. {advice}: {used[0]!r} or none.")
    if used:
        return used[0]
    if not (phrases := sorted(cell for cell in cells if " " in cell)):
        return "none"
    if all(is_number(word) for cell in cells for word in cell.split()):
        return "space"
    if has_repeated_ids or is_one_label:
        return "none"
    if is_list and _are_combinations(cells, " "):
        return "space"
    cell_counts = Counter(word for cell in cells for word in set(cell.split()))
    if not is_list and max(cell_counts.values()) == 1:
        return "none"
    raise InputError(f"{phrases[0][:80]!r} may be one tag or several. {advice}: space, or none.")


def _are_combinations(cells: set[str], separator: str) -> bool:
    """Whether the cells combine a set of tags: each part is also a whole cell, or there are fewer parts than cells.

    One shared word, as in `golden retriever` and `labrador retriever`, shows nothing.
    """
    lists = [[part.strip() for part in cell.split(separator) if part.strip()] for cell in cells]
    parts = {part for items in lists for part in items}
    return parts <= cells or (len(parts) < len(cells) and len(set(map(len, lists))) > 2)
