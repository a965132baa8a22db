"""What an update costs beside the first run, start-up aside, and how long planning 10 million rows takes.

python benchmarks/nightly.py DIRECTORY, where benchmarks/synthetic.py has written DIRECTORY. It appends 1% to the array.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zarr

from pcs_dask import Job
from pcs_dask.commands.reduce import reduce
from pcs_dask.engine.session import Session
from pcs_dask.storage.location import Location
from synthetic import labelled_rows


def timed(source: Path, store: Path, job: Job, session: Session) -> tuple[float, dict]:
    start = time.perf_counter()
    result = reduce(Location.from_path(source), Location.from_path(store), job, session)
    return time.perf_counter() - start, result


def update(source: Path, scratch: Path) -> None:
    job, array = Job(dims=20_480, workers=2, memory="1GB"), zarr.open_array(source)
    with Session(job) as session:
        session.cluster()
        zarr.create_array(scratch / "warm.zarr", data=array[:96], chunks=array.chunks)
        timed(scratch / "warm.zarr", scratch / "warmed.zarr", job, session)
        first, _ = timed(source, scratch / "reduced.zarr", job, session)
        array.append(labelled_rows(array.shape[0] // 100, array.shape[1], 20, seed=1)[0])
        second, result = timed(source, scratch / "reduced.zarr", job, session)
    print(f"first run {first:.1f} s; {result['new_rows']} more rows {second:.2f} s, {second / first:.1%}")


def planning(scratch: Path) -> None:
    """Planning reads no values but the last chunk's, so the other chunks can be empty files."""
    array = zarr.create_array(scratch / "tall.zarr", shape=(10_000_000, 4096), chunks=(1000, 4096), dtype="float32")
    array[-1] = np.ones(4096)
    for row_group in range(9_999):
        (directory := scratch / f"tall.zarr/c/{row_group}").mkdir()
        (directory / "0").touch()
    job = Job(dims=1024, dry_run=True)
    with Session(job) as session:
        seconds, result = timed(scratch / "tall.zarr", scratch / "planned.zarr", job, session)
    print(f"planning {seconds:.1f} s: {result['plan']}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        update(Path(sys.argv[1], "vectors.zarr"), Path(directory))
        planning(Path(directory))
