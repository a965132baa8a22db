"""The labels that a generation of a model stands for: what its tags obey, and what later labels are compared with."""

import io
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pcs_dask.columns import Strings, get_offsets, get_text, strings
from pcs_dask.digests import digest, mix
from pcs_dask.labels.matrix import LabelMatrix
from pcs_dask.labels.model import Labels
from pcs_dask.sources.catalog import Catalog
from pcs_dask.stages.labelled_rows import LabelledRows, find_by_any_id
from pcs_dask.storage.models import LABELS_KEY, SavedModel
from pcs_dask.storage.records import FORMAT, CorruptionError, read_with_checksum, write_with_checksum


@dataclass(frozen=True, eq=False)
class StoredLabels:
    ids: Strings
    concepts: list[str]
    matrix: LabelMatrix
    digest: str
    """Of the labelled contents and their labels, whatever their ids and their order."""
    training_digest: str
    """Of all that training depended on."""

    @classmethod
    def from_rows(cls, rows: LabelledRows, training_digest: str = "") -> StoredLabels:
        rows = rows[rows.labels.matrix.labelled_mask]
        return cls(
            rows.catalog.ids, rows.labels.concepts, rows.labels.matrix, hash_labelled_rows(rows), training_digest
        )

    @classmethod
    def read(cls, model: SavedModel) -> StoredLabels | None:
        """A generation of format version 1 has none, until a run finds that its labels are unchanged."""
        if model.header.format < FORMAT and LABELS_KEY not in model.directory.list_names():
            return None
        try:
            arrays = np.load(io.BytesIO(read_with_checksum(model.directory / LABELS_KEY)[0]), allow_pickle=False)
        except CorruptionError as error:
            raise CorruptionError(f"{error} Train again with --overwrite.") from None
        ids, concepts, digests = (_decode_strings(arrays, name) for name in ("ids", "concepts", "digests"))
        return cls(ids, concepts.to_pylist(), LabelMatrix.from_arrays(arrays), *digests.to_pylist())

    def write(self, model: SavedModel) -> None:
        write_with_checksum(model.directory / LABELS_KEY, self.to_bytes())

    def to_bytes(self) -> bytes:
        arrays = self.matrix.to_arrays()
        texts = {
            "ids": self.ids,
            "concepts": strings(self.concepts),
            "digests": strings([self.digest, self.training_digest]),
        }
        for name, column in texts.items():
            arrays |= {
                f"{name}_offsets": get_offsets(column) - get_offsets(column)[0],
                f"{name}_text": get_text(column),
            }
        np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()

    def equals(self, other: StoredLabels) -> bool:
        return (self.digest, self.training_digest) == (other.digest, other.training_digest) and self.ids.equals(
            other.ids
        )

    def align(self, catalog: Catalog) -> LabelMatrix:
        """Return one row of labels for each row of `catalog`, following renames."""
        return self.matrix.take_rows(find_by_any_id(catalog, self.ids))

    def to_file(self) -> Labels:
        return Labels("the model's labels", self.ids.to_pylist(), self.concepts, self.matrix)


def hash_labelled_rows(rows: LabelledRows) -> str:
    """An external source's contents are unknown until they are read, so there the rows' versions stand in."""
    catalog = rows.catalog
    identities = np.where(catalog.content_hashes != 0, catalog.content_hashes, catalog.versions)
    return digest(np.sort(mix(identities, rows.labels.matrix.hash_rows(rows.labels.concepts))))


def _decode_strings(arrays: np.lib.npyio.NpzFile, name: str) -> Strings:
    offsets, text = arrays[f"{name}_offsets"], arrays[f"{name}_text"]
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
