"""How `run` grows with its rows, and what adding 1,000 rows costs.

python benchmarks/scale.py [ROWS ...]. The default sizes need 20 GB of temporary space. Each size runs in its own
process, on a cluster of two workers. Times leave out starting Python, Dask and Prefect.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pcs_dask import Job
from pcs_dask.commands.run.stages import execute_run
from pcs_dask.commands.run.start import start_run
from pcs_dask.commands.run.summary import finish_run
from pcs_dask.engine.session import Session
from pcs_dask.reports.run_report import write_report
from pcs_dask.storage.location import Location

WIDTH, CONCEPTS, LABELS, PART_ROWS = 16, 100, 10_000, 100_000
DIRECTIONS = np.random.default_rng(0).standard_normal((WIDTH, CONCEPTS))


def write_part(directory: Path, start: int, row_count: int, label_step: int) -> list[str]:
    """Return the label table's lines for every `label_step`th row."""
    rows = np.random.default_rng(start).standard_normal((row_count, WIDTH), np.float32)
    ids = pc.binary_join_element_wise(
        "img", pc.utf8_lpad(pa.array(range(start, start + row_count)).cast("string"), 9, "0"), ""
    )
    table = pa.table({"id": ids, "vector": pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)})
    pq.write_table(table, directory / f"part-{start:09d}.parquet", compression="none", use_dictionary=False)
    is_tagged = rows[::label_step] @ DIRECTIONS > 1.8 * np.linalg.norm(DIRECTIONS, axis=0)
    tags = (";".join(f"c{concept}" for concept in np.flatnonzero(row)) or "c0" for row in is_tagged)
    return [f"{name},{cell}" for name, cell in zip(ids[::label_step].to_pylist(), tags, strict=True)]


def list_files(directory: Path) -> set[tuple[Path, int, int]]:
    return {
        (path, stat.st_mtime_ns, stat.st_size)
        for path in directory.rglob("*")
        if path.is_file() and (stat := path.stat())
    }


def time_run(directory: Path, job: Job, session: Session) -> tuple[float, dict]:
    start = time.perf_counter()
    with start_run(
        Location.from_path(directory / "parts"), Location.from_path(directory / "out"), job, session
    ) as inputs:
        write_report(result := execute_run(inputs), summary := finish_run(result))
    return time.perf_counter() - start, summary


def measure(directory: Path, row_count: int) -> str:
    job = Job(labels=[str(directory / "labels.csv")], workers=2, memory="2GB")
    with Session(job) as session:
        session.cluster()
        first_seconds, summary = time_run(directory, job, session)
        before = list_files(directory / "out")
        write_part(directory / "parts", row_count, 1000, 1000)
        update_seconds, update = time_run(directory, job, session)
    written = sum(size for *_, size in list_files(directory / "out") - before)
    stages = ", ".join(f"{name} {stage['seconds']:.1f}" for name, stage in summary["stages"].items())
    return (
        f"{summary['rows']:,} rows: {first_seconds:.1f} s ({stages}), mAP {summary['map']:.3f}; driver's peak "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB; {update['new_rows']:,} more rows "
        f"{update_seconds:.2f} s ({update_seconds / first_seconds:.1%}), {written / 1e6:.1f} MB written"
    )


def write_collection(directory: Path, row_count: int) -> None:
    (directory / "parts").mkdir()
    parts = (
        write_part(directory / "parts", start, PART_ROWS, row_count // LABELS)
        for start in range(0, row_count, PART_ROWS)
    )
    (directory / "labels.csv").write_text("\n".join(["id,tags", *(line for lines in parts for line in lines)]))


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (300_000, 3_000_000, 30_000_000)):
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, get_context("spawn")) as process:
            write_collection(Path(name), size)
            print(process.submit(measure, Path(name), size).result(), flush=True)
