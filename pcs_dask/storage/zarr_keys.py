"""The Zarr v3 keys that stores and models are made of.

They are written here, and not through zarr, so that each write is ordered, durable and under the writer's lease.
"""

import json
from collections.abc import Buffer, Sequence
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from pcs_dask.arrays import Array
from pcs_dask.columns import Strings, get_offsets, get_text
from pcs_dask.fitted import FittedPipeline, FittedStep
from pcs_dask.storage.headers import ArrayEntry, PipelineHeader, StepEntry
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import (
    CorruptionError,
    Record,
    add_checksum,
    read_if_listed,
    read_json,
    to_json,
    to_record,
    verify_checksum,
)

ATTRIBUTE = "pcs_dask"
GROUP: Record = {"zarr_format": 3, "node_type": "group", "attributes": {}}
CRC_BYTES = 4
CRC_RESIDUE = 0x48674BC7
"""The CRC of any bytes followed by their own CRC. The library releases the GIL for whole `bytes`, not for a part."""

type Nodes = dict[str, Record]
"""Zarr metadata by path."""


def make_array_node(shape: Sequence[int], chunks: Sequence[int], dtype: str, dimensions: Sequence[str]) -> Record:
    if dtype == "string":
        codecs = [{"name": "vlen-utf8", "configuration": {}}, {"name": "zstd", "configuration": {"level": 1}}]
    else:
        codecs = [{"name": "bytes", "configuration": {"endian": "little"}}]
    return {
        **GROUP,
        "node_type": "array",
        "shape": list(shape),
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [max(side, 1) for side in chunks]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": "" if dtype == "string" else "NaN" if dtype.startswith("float") else 0,
        "codecs": [*codecs, {"name": "crc32c"}],
        "dimension_names": list(dimensions),
    }


def encode_numbers(values: Array) -> tuple[Buffer, bytes]:
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return data.data, _compute_crc(data)


def encode_strings(column: Strings, length: int) -> bytes:
    """Encode a chunk of `length` strings as Zarr's vlen-utf8: the count, then each one's size and bytes."""
    offsets, text = get_offsets(column), get_text(column)
    sizes = np.pad(np.diff(offsets), (0, length - len(column))).astype("<u4")
    starts = 4 * np.arange(length) + np.pad(
        offsets[:-1] - offsets[0], (0, length - len(column)), constant_values=len(text)
    )
    body, is_text = np.empty(4 * length + len(text), np.uint8), np.ones(4 * length + len(text), bool)
    size_bytes = (starts[:, None] + np.arange(4)).ravel()
    body[size_bytes], is_text[size_bytes] = sizes.view(np.uint8), False
    body[is_text] = text
    data = pa.Codec("zstd", 1).compress(length.to_bytes(4, "little") + body.tobytes(), asbytes=True)
    return bytes(data + _compute_crc(data))


def holds_strings(key: Location, expected: bytes) -> bool:
    """Compare a chunk of strings by its text, since compressors change between releases."""
    from numcodecs import Zstd

    try:
        return bytes(Zstd().decode(read_chunk(key))) == bytes(Zstd().decode(expected[:-CRC_BYTES]))
    except CorruptionError:
        return False


def read_chunk(key: Location) -> Array:
    data = read_if_listed(key)
    if data is None:
        raise CorruptionError(f"{key} is missing.")
    return verify_crc(data, key)


def verify_crc(data: bytes, key: Location) -> Array:
    """Return a chunk's bytes, once they have matched their CRC."""
    if google_crc32c.value(data) != CRC_RESIDUE:
        raise CorruptionError(f"{key} is a damaged chunk: it does not match its checksum.")
    return np.frombuffer(data, np.uint8)[:-CRC_BYTES]


def make_root_node(header: Any, nodes: Nodes) -> Record:
    consolidated = {"kind": "inline", "must_understand": False, "metadata": nodes}
    return {**GROUP, "attributes": {ATTRIBUTE: add_checksum(to_record(header))}, "consolidated_metadata": consolidated}


def write_root(group: Location, header: Any, nodes: Nodes) -> None:
    """Write the one key that makes a state current. It repeats all the metadata, so readers see that change at once."""
    (group / "zarr.json").write(to_json(make_root_node(header, nodes)))


def read_root(group: Location) -> Record | None:
    """Return the header of a group that this package wrote, and None for anything else."""
    root = read_json(group / "zarr.json")
    attributes = root.get("attributes") if isinstance(root, dict) else None
    if not isinstance(attributes, dict) or ATTRIBUTE not in attributes:
        return None
    return verify_checksum(attributes[ATTRIBUTE], group / "zarr.json")


def write_nodes(group: Location, nodes: Nodes) -> None:
    for path, node in nodes.items():
        (group / path / "zarr.json").write(to_json(node))


def get_step_nodes(steps: Sequence[StepEntry]) -> Nodes:
    nodes = {"steps": GROUP}
    for number, step in enumerate(steps):
        nodes[f"steps/{number}"] = GROUP
        for name, array in step.arrays.items():
            dimensions = [f"{name}_{axis}" for axis in range(len(array.shape))]
            nodes[f"steps/{number}/{name}"] = make_array_node(array.shape, array.shape, array.dtype, dimensions)
    return nodes


def write_pipeline(group: Location, pipeline: FittedPipeline) -> dict[str, Any]:
    """Write the fitted arrays, and return the fields of the header that describe them."""
    entries = []
    for number, step in enumerate(pipeline.steps):
        arrays = _get_stored_arrays(step)
        for name, array in arrays.items():
            _get_only_chunk(group, number, name, array.ndim).write(*encode_numbers(array))
        shapes = {name: ArrayEntry(list(array.shape), array.dtype.name) for name, array in arrays.items()}
        parameters = json.loads(json.dumps(step.parameters))
        entries.append(StepEntry(step.kind, step.width, parameters, step.digest, shapes, step.decoding))
    write_nodes(group, get_step_nodes(entries))
    return {"input_width": pipeline.input_width, "lineage": pipeline.lineage, "steps": entries}


def read_pipeline(group: Location, header: PipelineHeader) -> FittedPipeline:
    steps = []
    for number, entry in enumerate(header.steps):
        arrays = {
            name: read_chunk(_get_only_chunk(group, number, name, len(a.shape))).view(a.dtype).reshape(a.shape)
            for name, a in entry.arrays.items()
        }
        fitted_on = arrays.pop("fitted_on", np.empty(0, np.uint64))
        steps.append(FittedStep(entry.kind, entry.width, entry.parameters, arrays, fitted_on, entry.decoding))
        if steps[-1].digest != entry.digest:
            raise CorruptionError(f"{group}/steps/{number} is damaged: its arrays are not the ones that were fitted.")
    return FittedPipeline(header.input_width, tuple(steps))


def _get_stored_arrays(step: FittedStep) -> dict[str, Array]:
    return step.arrays | ({"fitted_on": step.fitted_on} if len(step.fitted_on) else {})


def _get_only_chunk(group: Location, number: int, name: str, dimensions: int) -> Location:
    return group / f"steps/{number}/{name}/c{'/0' * dimensions}"


def _compute_crc(data: Any) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(CRC_BYTES, "little")
