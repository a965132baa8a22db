"""Label Studio's exports, which are tables with its own columns and addresses."""

import re
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from pcs_dask.labels.tables.model import NULL, Table, is_image_name

OWN_COLUMNS = ("id", "annotation_id", "annotator", "created_at", "updated_at", "lead_time", "agreement")
ADDRESS = re.compile(r".*?/data/(?:local-files/\?d=(.*)|upload/(?:\d+/)?(?:[0-9a-f]{8}-)?(.*))|(https?://[^?]*)")
"""An uploaded file gets a random prefix."""


def clean_export(table: Table) -> Table:
    """Drop the tool's own columns and turn its addresses into paths. Any other table is returned as it is."""
    annotation_column = table.find_column("annotation_id")
    if not (annotation_column and table.find_column("annotator") and len(table)):
        return table
    columns = table.drop_columns(*map(table.find_column, OWN_COLUMNS)).columns
    if (name := next((name for name, cells in columns.items() if is_image_name(_get_path(cells[0]))), None)) is None:
        return table
    ids = list(map(_get_path, columns.pop(name)))
    # A task that nobody has annotated is exported with empty cells.
    is_annotated = [cell not in ("", NULL) for cell in table.columns[annotation_column]]
    for other, cells in columns.items():
        columns[other] = [cell if is_known else NULL for cell, is_known in zip(cells, is_annotated, strict=True)]
    return replace(table, columns={name: ids} | columns)


def flatten_task(record: dict[str, Any]) -> dict[str, Any]:
    """Turn a task of the full JSON export into a row of the CSV export. Any other record is returned as it is."""
    if not (isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)):
        return record
    annotations = [annotation for annotation in record["annotations"] if not annotation.get("was_cancelled")]
    values = [result.get("value", {}) for annotation in annotations for result in annotation["result"]]
    tags = [value[key] for value in values for key in value if key.endswith(("labels", "choices", "taxonomy"))]
    return {**record["data"], "annotator": None, "annotation_id": len(annotations) or None, "labels": tags}


def _get_path(address: str) -> str:
    match = ADDRESS.match(address)
    return unquote(match[match.lastindex or 0]) if match else address
