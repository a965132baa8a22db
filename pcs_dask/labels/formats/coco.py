"""COCO's JSON annotations: instances, stuff or panoptic, and LVIS's federated form of them."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from pcs_dask.errors import InputError
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE, UNKNOWN
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.labels.tables.model import format_cell
from pcs_dask.progress import Reporter
from pcs_dask.sources.directory_names import escape_name
from pcs_dask.sources.streams import translate_decoder_errors
from pcs_dask.storage.location import Location
from pcs_dask.text import format_truncated_list

PARTS = ("images", "annotations", "categories")
OUTLINE_KEYS = ("segmentation", "keypoints", "bbox")

type Cell = tuple[str, str, int]
"""The id of an image, the id of a category, and a sign."""


def parse_json(text: str) -> Any:
    """Parse any JSON document, and drop COCO's outlines on the way, since they are most of such a file."""
    return json.loads(text, object_hook=_drop_outlines)


def is_coco(document: Any) -> bool:
    return isinstance(document, dict) and any(part in document for part in PARTS)


def read_coco(location: Location, document: dict[str, Any], reporter: Reporter) -> Labels:
    """A listed image is negative for each category that it has no annotation of.

    In a federated file, it is negative only for its `neg_category_ids`, and unknown for the rest.
    """
    for part in PARTS:
        if not isinstance(document.get(part), list):
            raise InputError(f"{location} has no list {part!r}. COCO labels need {', '.join(PARTS)}.")
    images = _index_names(list(map(_add_file_name, document["images"])), "file_name", "image", location)
    categories = _index_names(document["categories"], "name", "category", location)
    cells = {*_iter_annotations(document["annotations"], location), *_iter_absences(document["images"], location)}
    if unknown := sorted({category for _, category, _ in cells} - categories.keys()):
        listed = format_truncated_list(unknown, len(unknown))
        raise InputError(f"{location} uses categories that it does not list: {listed}.")
    if unlisted := sorted({image for image, _, _ in cells} - images.keys()):
        listed = format_truncated_list(unlisted, len(unlisted))
        reporter.warn(f"{len(unlisted):,} image ids in {location} have annotations but are not listed: {listed}")
    if not (
        named := [(images[image], categories[category], sign) for image, category, sign in cells if image in images]
    ):
        raise InputError(f"{location} has no annotation of any image that it lists.")
    is_federated = any("neg_category_ids" in image for image in document["images"])
    ids, concepts, signs = zip(*((name, None, UNKNOWN) for name in images.values()), *named, strict=True)
    kind = LabelKind.PAIRS if is_federated else LabelKind.TAG_LISTS
    labels = Labels.from_cells(location, ids, concepts, signs, {}, kind, categories.values())
    if is_federated:
        return replace(labels, description="federated COCO annotations")
    return replace(labels, kind=LabelKind.INDICATORS, description="COCO annotations")


def _drop_outlines(record: dict[str, Any]) -> dict[str, Any]:
    if "category_id" in record:
        for key in OUTLINE_KEYS:
            record.pop(key, None)
    return record


def _add_file_name(image: Any) -> Any:
    """LVIS names an image only by its address."""
    if isinstance(image, dict) and not image.get("file_name") and isinstance(url := image.get("coco_url"), str):
        return image | {"file_name": unquote(url.partition("?")[0].rpartition("/")[2])}
    return image


def _get_field(record: Any, key: str, kind: str, location: Location) -> str:
    value = record.get(key) if isinstance(record, dict) else None
    if not isinstance(value, str | int | float) or not (text := format_cell(value)):
        raise InputError(f"{location} has an entry for one {kind} without {key!r}: {str(record)[:80]}")
    return text


def _index_names(records: list[Any], key: str, kind: str, location: Location) -> dict[str, str]:
    """Map each record's id to its name."""
    pairs = dict.fromkeys((_get_field(r, "id", kind, location), _get_field(r, key, kind, location)) for r in records)
    if len(names := dict(pairs.keys())) < len(pairs):
        repeated = Counter(number for number, _ in pairs).most_common(1)[0][0]
        raise InputError(f"{location} gives the id {repeated} to more than one {kind}. Renumber them.")
    with translate_decoder_errors(f"{location} has a name that is not text"):
        return {number: escape_name(name) for number, name in names.items()}


def _iter_annotations(annotations: list[Any], location: Location) -> Iterator[Cell]:
    for annotation in annotations:
        image, segments = _get_field(annotation, "image_id", "annotation", location), annotation.get("segments_info")
        for segment in segments if isinstance(segments, list) else [annotation]:
            yield image, _get_field(segment, "category_id", "annotation", location), POSITIVE


def _iter_absences(images: list[dict[str, Any]], location: Location) -> Iterator[Cell]:
    for image in images:
        if not isinstance(categories := image.get("neg_category_ids") or [], list):
            raise InputError(f"{location} has 'neg_category_ids' that are not a list: {str(categories)[:80]}")
        yield from ((format_cell(image["id"]), format_cell(category), NEGATIVE) for category in categories)
