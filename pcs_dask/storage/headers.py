"""The headers of stores, models and tag tables. docs/formats.md specifies them."""

from dataclasses import dataclass, field
from typing import Any

from pcs_dask.options.base import Settings
from pcs_dask.storage.records import FORMAT, Record, from_record

VERSION_1_KEYS = {"asked": "requested", "ledger": "manifest", "recipe": "parameters", "last_stamp": "last_version"}
VERSION_1_LABEL_CHUNK_ROWS = 65_536


@dataclass(frozen=True)
class ArrayEntry:
    shape: list[int]
    dtype: str


@dataclass(frozen=True)
class StepEntry:
    kind: str
    width: int
    parameters: dict[str, Any]
    digest: str
    arrays: dict[str, ArrayEntry]
    decoding: int = 1


@dataclass(frozen=True)
class PartEntry:
    """One file of a matrix whose rows have no ids of their own."""

    key: str
    rows: int
    ids_digest: str = ""
    """Of the lines of --ids that belong to it."""


@dataclass(frozen=True, kw_only=True)
class SourceState:
    """What an output remembers of its source, to recognise it and to number its rows."""

    url: str = ""
    """A bare name if it lies beside the output, so that the two can move together."""
    lineage: str = ""
    version: str = ""
    """A digest of its partitions' versions. Only tag tables record it."""
    width: int = 0
    rows: int = 0
    last_version: int = 0
    """Of the last row, which was found to be written."""
    numbered: bool = False
    parts: list[PartEntry] = field(default_factory=list)
    """In the order that numbers their rows."""
    in_natural_order: bool = True
    declares_splits: bool = False
    reading: Settings = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class OutputHeader:
    format: int = FORMAT
    rows: int = 0
    """As last published, of any status."""
    manifest: str | None = None
    """The manifest's digest when it was last published."""
    chunk_rows: int
    partition_rows: int
    """A multiple of `chunk_rows`."""
    source: SourceState = SourceState()


@dataclass(frozen=True, kw_only=True)
class PipelineHeader:
    input_width: int
    lineage: str
    steps: list[StepEntry]
    requested: Settings
    """The options that were given."""
    settings: Settings
    """The values that they led to."""


@dataclass(frozen=True, kw_only=True)
class StoreHeader(OutputHeader, PipelineHeader):
    kind: str = "store"
    dims: int
    array: str
    columns: int
    dtype: str
    embedding_bytes: int = 0
    provisional_rows: int = 0
    """If the steps may still be fitted again, the number of rows that they were fitted on."""


@dataclass(frozen=True, kw_only=True)
class ModelHeader(PipelineHeader):
    format: int = FORMAT
    kind: str = "model"
    generation: int
    time: str
    rows: int
    made_from: str
    """A digest of the training rows and their labels."""


@dataclass(frozen=True)
class TaggingModel:
    generation: int
    lineage: str
    concepts: list[str]
    labels: str = ""
    """A digest of the labels that override the predictions."""


@dataclass(frozen=True, kw_only=True)
class TagsHeader(OutputHeader):
    model: TaggingModel


def parse_header[H](record: Record, model: type[H]) -> H:
    """Read a header of any format version."""
    return from_record(_upgrade_version_1(record) if record["format"] == 1 else record, model)


def _upgrade_version_1(record: Record) -> Record:
    header = _rename_keys(record)
    header["steps"] = list(map(_rename_keys, header.get("steps", ())))
    header["source"] = _rename_keys(source) if isinstance(source := header.get("source"), dict) else {}
    if chunk_rows := header.get("chunk_rows"):
        header["partition_rows"] = chunk_rows * max(VERSION_1_LABEL_CHUNK_ROWS // chunk_rows, 1)
    return header


def _rename_keys(record: Record) -> Record:
    return {VERSION_1_KEYS.get(key, key): value for key, value in record.items()}
