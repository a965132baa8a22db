"""What a run's report shows of each concept: its curve, its top images and its worst mistakes."""

import io
from base64 import b64encode
from functools import partial

import numpy as np

from pcs_dask.arrays import Floats, Ints, Mask
from pcs_dask.columns import strings
from pcs_dask.engine.selection import has_id, select_rows
from pcs_dask.engine.session import Session
from pcs_dask.kernels.ranking import interpolate_precision
from pcs_dask.labels.matrix import POSITIVE, UNKNOWN
from pcs_dask.rows import TASK_WORK_BYTES, Rows
from pcs_dask.sources.images.decoding import DecodedImage, shrink_image
from pcs_dask.sources.source import Source
from pcs_dask.storage.records import Record

CURVE_POINTS = 40
MAX_EXAMPLES = 3000
"""On the whole page, so that a thousand concepts stay within a few megabytes."""
EXAMPLES_IN_ROW = 6
THUMBNAIL_SIDE = 96


def describe_concept(signs: Ints, scores: Floats, tagged: Mask, ids: list[str], concepts: int) -> Record:
    """`signs`, `scores` and `tagged` have an entry for each test row, and some row is positive."""
    known = np.flatnonzero(signs != UNKNOWN)
    recalls = np.linspace(0, 1, CURVE_POINTS + 1)
    envelope = interpolate_precision(signs[known] == POSITIVE, scores[known], recalls)
    ranked = known[np.argsort(-scores[known], kind="stable")]
    positive, count = signs[ranked] == POSITIVE, min(max(MAX_EXAMPLES // (3 * concepts), 1), EXAMPLES_IN_ROW)
    rows = {
        "Top scores": ranked,
        "Tagged wrongly": ranked[~positive & tagged[ranked]],
        "Missed": ranked[positive & ~tagged[ranked]][::-1],
    }
    return {
        "curve": " ".join(f"{100 * r:g},{100 * (1 - p):.0f}" for r, p in zip(recalls, envelope, strict=True)),
        "examples": [
            [title, [[ids[row], round(float(scores[row]), 3), bool(signs[row] == POSITIVE)] for row in chosen[:count]]]
            for title, chosen in rows.items()
        ],
    }


def make_thumbnails(source: Source, ids: list[str], session: Session) -> dict[str, str]:
    """Return a JPEG in base 64 for each image that can still be read."""
    if not source.holds_images or not ids:
        return {}
    selection = select_rows(source, session, partial(has_id, strings(ids)))
    selection = selection[selection.catalog.valid_mask]
    parts = session.executor(0).map(
        "report-thumbnails", _encode_thumbnails, selection.rows.split_into_parts(8 * TASK_WORK_BYTES)
    )
    result = zip(selection.catalog.ids.to_pylist(), (text for part in parts for text in part), strict=True)
    return {name: text for name, text in result if text}


def _encode_thumbnails(images: Rows) -> list[str]:
    texts = []
    for batch in images.iterate_batches():
        images_in_batch = iter(batch.values)
        texts += [_encode_jpeg(next(images_in_batch)) if is_valid else "" for is_valid in batch.valid_mask]
    return texts


def _encode_jpeg(image: DecodedImage) -> str:
    shrink_image(image, THUMBNAIL_SIDE, THUMBNAIL_SIDE).save(file := io.BytesIO(), "JPEG", quality=70, optimize=True)
    return b64encode(file.getvalue()).decode()
