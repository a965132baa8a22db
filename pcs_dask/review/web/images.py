"""Reading one of a run's images by id, without holding an index of all rows."""

import io
from functools import lru_cache

import numpy as np

from pcs_dask.columns import index_in, strings
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.images.decoding import shrink_image
from pcs_dask.sources.source import Source
from pcs_dask.storage.location import ABSENT
from pcs_dask.storage.outputs.row_index import get_id_range

CACHED_PARTITIONS = 4
JPEG_QUALITY = 85


class ImageIndex:
    """Keeps each partition's range of ids. A listing is sorted, so an id is in the range of few partitions."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._read_catalog = lru_cache(CACHED_PARTITIONS)(self._read_partition)
        self._id_ranges = [get_id_range(self._read_catalog(index).ids) for index in range(len(source.partitions))]

    def render_jpeg(self, row_id: str, max_side: int) -> bytes | None:
        """Return None if the image is gone or unreadable. Encoding it again serves pixels and no other bytes."""
        for index in (index for index, (low, high) in enumerate(self._id_ranges) if low <= row_id <= high):
            catalog = self._read_catalog(index)
            if len(rows := np.flatnonzero(index_in(catalog.ids, strings([row_id])) >= 0)):
                try:
                    images = next(self._source.get_rows(catalog[rows]).iterate_batches()).values
                except ABSENT:
                    return None
                for image in images:
                    shrink_image(image, max_side, max_side).save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
                    return file.getvalue()
        return None

    def _read_partition(self, index: int) -> Catalog:
        return self._source.read_catalog(self._source.partitions[index])
