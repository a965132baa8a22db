"""From JSON Lines, or a JSON list or mapping, to a table of text."""

import json
from typing import Any

from pcs_dask.errors import InputError
from pcs_dask.labels.formats.label_studio import flatten_task
from pcs_dask.labels.tables.model import Table, format_cell, validate_cell_count
from pcs_dask.sources.streams import translate_decoder_errors
from pcs_dask.storage.location import Location


def parse_json_lines(location: Location, text: str) -> list[Any]:
    records = []
    with translate_decoder_errors(f"{location} is not valid JSON Lines"):
        for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
            try:
                records += [json.loads(line)] if line.strip() else []
            except json.JSONDecodeError as error:
                raise InputError(f"line {number} of {location} is not valid JSON: {error.msg}.") from None
    return records


def tabulate_records(location: Location, document: Any) -> Table:
    """`document` is a list of objects, or an object that maps each id to its labels."""
    if isinstance(document, dict):
        name = "labels" if any(isinstance(value, list) for value in document.values()) else "label"
        document = [{"id": key} | (item if isinstance(item, dict) else {name: item}) for key, item in document.items()]
    if not isinstance(document, list) or not document or not all(isinstance(record, dict) for record in document):
        raise InputError(
            f"{location} holds no labels. JSON labels are COCO's, a list of objects, or an object of ids and labels."
        )
    with translate_decoder_errors(f"cannot read the records of {location}"):
        records = list(map(flatten_task, document))
        names = dict.fromkeys(name for record in records for name in record)
        validate_cell_count(location, len(names) * len(records))
        columns = {name.strip(): [format_cell(record.get(name)) for record in records] for name in names}
        for name, cells in columns.items():
            (name + "".join(cells)).encode()  # JSON can spell half of a surrogate pair, which is not text.
    return Table(location, dict(columns), is_typed=True)
