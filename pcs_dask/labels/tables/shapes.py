"""The shapes of a label table: a column for each concept, pairs with a value, a list of tags, or one label a row."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain, compress

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.errors import InputError
from pcs_dask.labels.matrix import POSITIVE, LabelMatrix
from pcs_dask.labels.model import LabelKind, Labels, merge_spellings, validate_concept_count
from pcs_dask.labels.tables.model import NULL, TAG_LIST_NAME, Column, Table, is_number, normalize_name
from pcs_dask.labels.tables.tag_cells import split_cells
from pcs_dask.labels.tables.values import EMPTY, OTHER, convert_to_signs, find_missing_values, parse_indicators
from pcs_dask.options.labels import LabelOptions
from pcs_dask.text import format_truncated_list, unescape_cell

ANSWER_NAME = re.compile("value|answer|(is)?present|presence|(is)?positive")
CONFIDENCE_NAME = re.compile("(label)?(confidence|conf|score|probability|prob)(score)?")


@dataclass(frozen=True)
class ShapeReader:
    """Reads the label columns of a table whose ids are known. Each method is one shape."""

    table: Table
    ids: Column
    options: LabelOptions

    def read_indicators(self, indicators: dict[str, Array]) -> Labels:
        location, names = self.table.location, list(indicators)
        validate_concept_count(location, len(names))
        for name, codes in indicators.items():
            self._validate_indicators(name, codes, "for a column of class numbers, pass --label-column")
        signs = convert_to_signs(np.stack(list(indicators.values()), axis=1), location, self.options, True)
        return self._from_signs(names, signs, f"a column for each of {format_truncated_list(names, len(names))}")

    def read_pairs(self, concept_name: str, value_name: str) -> Labels:
        """Read (id, concept, yes or no) rows, where every pair that is not listed is unknown."""
        signs, is_confidence = (
            self._parse_values(value_name),
            bool(CONFIDENCE_NAME.fullmatch(normalize_name(value_name))),
        )
        cells = self.table.columns[concept_name]
        if is_confidence and not (parse_indicators(self.table.columns[value_name]) <= 0).any():
            # No absence is recorded, so these are ordinary labels, each with its confidence.
            kept = [cell if sign == POSITIVE else NULL for cell, sign in zip(cells, signs.tolist(), strict=True)]
            return replace(self, table=replace(self.table, columns={concept_name: kept})).read_tags(concept_name)
        missing = find_missing_values(set(cells), self._describe(concept_name), self.options) - {"NA"} | {""}
        is_named = [cell not in missing for cell in cells]
        ids, concepts = (list(map(unescape_cell, compress(column, is_named))) for column in (self.ids, cells))
        labels = Labels.from_cells(self.table.location, ids, concepts, signs[is_named], {}, LabelKind.PAIRS)
        return replace(labels, description=f"concepts in {concept_name!r} with yes or no in {value_name!r}")

    def read_tags(self, name: str) -> Labels:
        """Read a column of classes, or of lists of tags."""
        cells, origin = self.table.columns[name], self._describe(name)
        has_repeated_ids = len(set(self.ids)) < len(self.ids)
        tags, are_printed = split_cells(set(cells), name, origin, self.options.tag_separator, has_repeated_ids)
        if are_printed and (vectors := self._read_indicator_vectors(name, tags)):
            return vectors
        missing = find_missing_values(set(chain.from_iterable(tags.values())), origin, self.options)
        if "NA" in missing and self.options.missing_values is None and self._is_beside_other_tags("NA", cells, tags):
            missing.remove("NA")
        is_list = are_printed or bool(TAG_LIST_NAME.fullmatch(normalize_name(name))) or max(map(len, tags.values())) > 1
        # An empty list says that no tag applies; an empty class, or a placeholder, that the row is not labelled yet.
        entries: dict[str, list[str | None]] = {
            cell: [tag for tag in parts if tag not in missing] if parts else [None] * is_list
            for cell, parts in tags.items()
        }
        if not any(map(any, entries.values())):
            raise InputError(f"{origin} is empty, or holds only placeholders for a missing value.")
        rows = list(map(entries.__getitem__, cells))
        counts = np.fromiter(map(len, rows), np.intp, len(rows))
        ids = self.ids if (counts == 1).all() else np.repeat(np.array(self.ids, object), counts).tolist()
        kind = LabelKind.TAG_LISTS if is_list else LabelKind.CLASSES
        labels = Labels.from_cells(self.table.location, ids, list(chain.from_iterable(rows)), POSITIVE, {}, kind)
        shown = sorted(missing - {NULL})
        remark = f" (unknown: {format_truncated_list(map(repr, shown), len(shown))})" if shown else ""
        return replace(labels, description=f"{'lists of tags' if is_list else 'one label a row'} in {name!r}{remark}")

    def _describe(self, name: str) -> str:
        return f"column {name!r} of {self.table.location}"

    def _from_signs(self, concepts: list[str], signs: Array, description: str) -> Labels:
        location = self.table.location
        names, column_of = merge_spellings(concepts)
        if len(names) == len(concepts) and len(set(self.ids)) == len(self.ids):
            concepts = [names[column_of[concept]] for concept in concepts]
            return Labels(
                str(location), list(self.ids), concepts, LabelMatrix.from_dense(signs), description=description
            )
        ids = [name for name in self.ids for _ in concepts]
        labels = Labels.from_cells(location, ids, concepts * len(self.ids), signs.ravel(), {}, LabelKind.INDICATORS)
        return replace(labels, description=description)

    def _read_indicator_vectors(self, name: str, tags: dict[str, list[str]]) -> Labels | None:
        """Lists of one length that hold only 0 and 1, such as [0, 1, 0], have a value for each concept."""
        vectors = {cell: parts for cell, parts in tags.items() if parts and cell != NULL}
        lengths, values = set(map(len, vectors.values())), set(chain.from_iterable(vectors.values()))
        if len(lengths) != 1 or (width := min(lengths)) < 2 or not values <= {"0", "1", "-1", "True", "False"}:
            return None
        validate_concept_count(self.table.location, width)
        codes = {cell: parse_indicators(parts) for cell, parts in vectors.items()}
        absent = np.full(width, EMPTY, np.int8)
        indicators = np.stack([codes.get(cell, absent) for cell in self.table.columns[name]])
        signs = convert_to_signs(indicators, self._describe(name), self.options, False)
        return self._from_signs(list(map(str, range(width))), signs, f"vectors of yes and no in {name!r}")

    def _is_beside_other_tags(self, tag: str, cells: Column, tags: dict[str, list[str]]) -> bool:
        """R's NA is also an abbreviation. A row that has other tags too is not missing its labels."""
        tagged_ids = {name for name, cell in zip(self.ids, cells, strict=True) if tag in tags[cell]}
        pairs = {
            (name, part)
            for name, cell in zip(self.ids, cells, strict=True)
            if name in tagged_ids
            for part in tags[cell]
        }
        return max(Counter(name for name, _ in pairs).values()) > 1

    def _parse_values(self, name: str) -> Array:
        cells, threshold = self.table.columns[name], self.options.label_threshold
        codes = parse_indicators(cells)
        if threshold is not None:
            numbers = {cell: float(cell.replace(",", ".")) >= threshold for cell in set(cells) if is_number(cell)}
            is_numeric = np.fromiter(map(numbers.__contains__, cells), bool, len(cells))
            codes[is_numeric] = list(map(numbers.__getitem__, compress(cells, is_numeric)))
        self._validate_indicators(name, codes, "for confidences, pass the lowest that means yes as --label-threshold")
        return convert_to_signs(codes, self._describe(name), self.options, False)

    def _validate_indicators(self, name: str, codes: Array, advice: str) -> None:
        if OTHER in codes:
            row = int(np.argmax(codes == OTHER))
            raise InputError(
                f"{self.table.location} has {self.table.columns[name][row][:80]!r} for id {self.ids[row]!r} in column "
                f"{name!r}, which takes 1, 0, -1, yes, no or nothing; {advice}."
            )
