"""`sparsity` and `reduce` as whole commands, against dask.array on a LocalCluster, start-up included on both sides.

python benchmarks/streaming.py [DIRECTORY], where benchmarks/synthetic.py has written DIRECTORY. Without one, it writes
11,540 x 327,680 values (15 GB) into the temporary directory.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from timing import race

DIMS = 20_480


def peer(work: str, source: str, out: str = "") -> None:
    import dask.array as da
    import numpy as np
    import scipy.sparse
    from distributed import Client

    with Client(host="127.0.0.1", dashboard_address=None, threads_per_worker=1) as client:
        rows = da.from_zarr(source)
        if work == "sparsity":
            curve = rows.map_blocks(lambda block: np.sort(np.abs(block), axis=1)).mean(axis=0, dtype=float)
            da.compute(curve, rows.mean(axis=0, dtype=float))
            return
        rng, width = np.random.default_rng(0), rows.shape[1]
        if work == "sketch":
            signs, indices = rng.choice(np.float32([-1, 1]), width), rng.integers(DIMS, size=width)
            model, apply = scipy.sparse.csr_array((signs, indices, np.arange(width + 1)), (width, DIMS)), multiply
        else:
            from sklearn.random_projection import SparseRandomProjection

            model, apply = SparseRandomProjection(DIMS, random_state=0).fit(rows[:1].compute()), transform
        options = {"chunks": (rows.chunks[0], DIMS), "meta": np.empty((0, 0), np.float32)}
        rows.map_blocks(apply, client.scatter(model, broadcast=True), **options).to_zarr(out)


def multiply(block: object, matrix: object) -> object:
    return block @ matrix


def transform(block: object, model: object) -> object:
    return model.transform(block)


def reading_seconds(source: Path) -> float:
    """The limit: the same workers read, decode and check the chunks, and do nothing with them."""
    from pcs_dask.engine.selection import select_rows
    from pcs_dask.engine.session import Session
    from pcs_dask.options.reading import ReadOptions
    from pcs_dask.rows import TASK_WORK_BYTES
    from pcs_dask.sources.opening import open_source
    from pcs_dask.sources.source import OpenRequest
    from pcs_dask.storage.location import Location

    with Session() as session:
        rows, times = select_rows(open_source(OpenRequest(Location.from_path(source), ReadOptions())), session).rows, []
        for _ in range(3):
            start = time.perf_counter()
            session.executor(0).hold(
                "read", lambda part: sum(map(len, part.iterate_batches())), rows.split_into_parts(TASK_WORK_BYTES)
            )
            times.append(time.perf_counter() - start)
    return median(times)


def main(source: Path, scratch: Path) -> None:
    def run(*arguments: object) -> float:
        with tempfile.TemporaryDirectory(dir=scratch) as out:
            words, start = [str(word).replace("OUT", f"{out}/out.zarr") for word in arguments], time.perf_counter()
            subprocess.run([sys.executable, *words], check=True, capture_output=True)
            return time.perf_counter() - start

    def against(name: str, work: str, *ours: object, repeats: int = 3) -> None:
        seconds, _ = race(
            name, lambda: run("-m", "pcs_dask", *ours), lambda: run(__file__, work, source, "OUT"), repeats, False
        )
        print(f"  reading alone takes {limit:.3g} s, so {limit / seconds:.0%} of that limit is reached")

    like = scratch / "like.zarr"
    run("-m", "pcs_dask", "reduce", source, like, "--dims", DIMS)
    limit = reading_seconds(source)
    against("sparsity", "sparsity", "sparsity", source)
    against("reduce --like, against CountSketch", "sketch", "reduce", source, "OUT", "--like", like)
    against(
        "reduce --dims, against SparseRandomProjection", "project", "reduce", source, "OUT", "--dims", DIMS, repeats=1
    )


if __name__ == "__main__":
    if sys.argv[2:]:
        peer(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as directory:
            if not sys.argv[1:]:
                subprocess.run(
                    [sys.executable, Path(__file__).with_name("synthetic.py"), directory, "11540", "327680"], check=True
                )
            main(Path([*sys.argv, directory][1], "vectors.zarr"), Path(directory))
