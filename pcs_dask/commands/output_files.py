"""The --out file of the commands that print a table."""

import csv
import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from pcs_dask.errors import InputError
from pcs_dask.queries.collection import Collection
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record
from pcs_dask.storage.run_directory import OUTPUTS
from pcs_dask.text import escape_formula


def validate_csv_output(out: Location | None, collection: Collection, overwrite: bool) -> None:
    if not out:
        return
    if out.suffix != ".csv":
        raise InputError(f"--out takes a .csv file, not {out}.")
    if not overwrite and out.get_entry():
        raise InputError(f"{out} exists. Choose another --out, or pass --overwrite.")
    validate_outside_collection(out, collection)


def validate_outside_collection(out: Location, collection: Collection) -> None:
    """Even --overwrite never replaces a run's labels, its answers, its input or a file of its outputs."""
    protected = [collection.vectors.location]
    if directory := collection.directory:
        state = directory.read_state()
        paths = [*state.options.get("labels", ()), state.options.get("ids")]
        protected += [Location(path) for path in paths if path and path != "none" and Location(path).get_entry()]
        protected += [directory.answers, directory.journal.directory, *map(directory.get_output, OUTPUTS)]
    for location in protected:
        if location.holds(out):
            raise InputError(f"{out} is an input or an output of {collection}, or lies in one. Choose another path.")


def emit_table(columns: dict[str, Sequence[Any]], out: Location | None, inline_key: str | None) -> Record:
    """Write CSV to `out` or stdout. With `inline_key` and no `out`, return the rows under that key instead."""
    rows = zip(*columns.values(), strict=True)
    if inline_key and not out:
        return {inline_key: [dict(zip(columns, row, strict=True)) for row in rows]}
    with open_text_output(out) as file:
        _write_csv(file, [columns, *rows])
    return {"out": out and out.url}


@contextmanager
def open_text_output(out: Location | None) -> Iterator[IO[str]]:
    if out is None:
        yield sys.stdout
        return
    with out.writing() as binary:
        text = io.TextIOWrapper(binary, "utf-8", newline="")
        yield text
        text.detach()


def _write_csv(file: IO[str], rows: Iterable[Iterable[Any]]) -> None:
    escaped = ([escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(file, lineterminator="\n").writerows(escaped)
