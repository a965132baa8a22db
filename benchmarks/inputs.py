"""How long it takes to join a million labels, to plan 100,000 images, and to read each form of vectors.

python benchmarks/inputs.py [labels] [images] [vectors]. It needs about 2 GB of temporary space.
"""

import io
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
from PIL import Image
from scipy import sparse

from pcs_dask import Job
from pcs_dask.columns import make_blanks, strings
from pcs_dask.commands.extract import extract
from pcs_dask.engine.selection import select_rows
from pcs_dask.engine.session import Session
from pcs_dask.labels.files import read_label_files
from pcs_dask.labels.id_filter import IdFilter
from pcs_dask.labels.joining import Candidates, join_labels
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.progress import Reporter
from pcs_dask.sources.images.decoding import decode_image
from pcs_dask.stages.inputs import get_vectors, open_input
from pcs_dask.storage.location import Location

LABEL_ROWS, IMAGES, SHAPE = 1_000_000, 100_000, (32_768, 4096)


@contextmanager
def print_time(name: str, size: int = 0) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    print(f"{name}: {seconds:.2f} s" + f", {size / seconds / 1e6:,.0f} MB/s" * bool(size), flush=True)


def time_labels(scratch: Path) -> None:
    """The times include reading the table, whose rows are shuffled."""
    ids = [f"day{row % 365}/img_{row:07d}.jpg" for row in range(LABEL_ROWS)]
    column, order = strings(ids), np.random.default_rng(0).permutation(LABEL_ROWS)
    valid_mask = np.ones(LABEL_ROWS, bool)
    candidates = Candidates("rows", column, valid_mask, make_blanks(LABEL_ROWS), False, LABEL_ROWS, 0, 2, ids[:2], True)
    marks = [",".join("01"[column == concept] for column in range(20)) for concept in range(20)]
    tables = {
        "one label a row": ("id,label", lambda row: f"{ids[row]},c{row % 20}"),
        "ids without directory and extension": ("id,label", lambda row: f"img_{row:07d},c{row % 20}"),
        "ids with more directories": ("id,label", lambda row: f"D:\\photos\\{ids[row]},c{row % 20}"),
        "lists of tags, and splits": ("id,tags,split", lambda row: f"{ids[row]},c{row % 20};other,train"),
        "20 columns": ("id," + ",".join(f"c{c}" for c in range(20)), lambda row: f"{ids[row]},{marks[row % 20]}"),
    }
    for name, (header, line) in tables.items():
        (path := scratch / "labels.csv").write_text("\n".join([header, *map(line, order.tolist())]))
        with print_time(f"join {LABEL_ROWS:,} labels, {name}"):
            files = read_label_files(Job(labels=[str(path)]), None, Reporter())
            joined = join_labels(files, candidates, Reporter())
        assert np.array_equal(joined.values[:, joined.concepts.index("c7")] > 0, np.arange(LABEL_ROWS) % 20 == 7)
    for count in (10_000, LABEL_ROWS):
        files = [Labels.from_cells("labels", ids[:count], ["cat"] * count, 1, {}, LabelKind.CLASSES)]
        with print_time(f"build the id filter of {count:,} labels"):
            id_filter = IdFilter.from_files(files)
        with print_time(f"filter {LABEL_ROWS:,} ids with it"):
            assert id_filter(column).sum() == count


def time_images(scratch: Path) -> None:
    rng, directory = np.random.default_rng(0), scratch / "photos"
    Image.fromarray(rng.integers(0, 255, (16, 16), np.uint8)).save(small := io.BytesIO(), "JPEG")
    for number in range(IMAGES):
        (path := directory / f"class{number % 100}/{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(small.getvalue())
    for path in (directory, *(shutil.make_archive(str(directory), form, directory) for form in ("zip", "gztar"))):
        with Session(job := Job(dry_run=True)) as session, print_time(f"plan {IMAGES:,} images in {Path(path).name}"):
            plan = extract(Location.from_path(path), Location.from_path(scratch / "features.zarr"), job, session)[
                "plan"
            ]
        assert plan["rows"] == IMAGES
    photo = Image.fromarray(rng.integers(0, 255, (600, 800, 3), np.uint8)).resize((8192, 6144))
    photo.save(large := io.BytesIO(), "JPEG", quality=90)
    with print_time("decode a 50-megapixel JPEG"):
        decode_image(large.getvalue())


def write_hdf5(path: Path, rows: np.ndarray, **options: object) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rows, **options)


def write_each(directory: Path, rows: np.ndarray) -> None:
    directory.mkdir()
    for number, row in enumerate(rows):
        np.save(directory / f"{number}.npy", row)


def time_vector_formats(scratch: Path) -> None:
    """One thread reads every row of a file in the page cache, whose values are nine tenths zeros."""
    rows = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    rows[rows < 1.28] = 0
    lists = pa.FixedSizeListArray.from_arrays(rows.ravel(), SHAPE[1])
    writers = {
        "rows.npy": lambda path: np.save(path, rows),
        "columns.npy": lambda path: np.save(path, np.asfortranarray(rows)),
        "a file a vector": lambda path: write_each(path, rows),
        "compressed.npz": lambda path: np.savez_compressed(path, rows),
        "contiguous.h5": lambda path: write_hdf5(path, rows),
        "gzip.h5": lambda path: write_hdf5(path, rows, compression="gzip", compression_opts=1),
        "compressed.mat": lambda path: scipy.io.savemat(path, {"X": rows}, do_compression=True),
        "lists.parquet": lambda path: pq.write_table(pa.table({"embedding": lists}), path, row_group_size=2048),
        "csr.npz": lambda path: sparse.save_npz(path, sparse.csr_array(rows), compressed=False),
        "csc.npz": lambda path: sparse.save_npz(path, sparse.csc_array(rows), compressed=False),
    }
    for name, write in writers.items():
        with tempfile.TemporaryDirectory(dir=scratch) as directory, Session() as session:
            write(path := Path(directory, name))
            with print_time(f"read {name}", rows.nbytes):
                source = open_input(Location.from_path(path), Job(), session)
                count = sum(map(len, get_vectors(select_rows(source, session), session).iterate_matrices()))
        assert count == len(rows)


if __name__ == "__main__":
    parts = {"labels": time_labels, "images": time_images, "vectors": time_vector_formats}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
