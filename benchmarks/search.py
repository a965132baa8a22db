"""`find` against faiss's exhaustive scalar-quantiser search, and the growth of `duplicates`, on 128-byte rows.

python benchmarks/search.py DIRECTORY [find] [command] [duplicates]. The stores are kept in DIRECTORY: 1.5 GB.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from pathlib import Path
from statistics import median

import numpy as np
import zarr

from pcs_dask import open_store
from pcs_dask.queries.ranking import CodeScorer, TopRows
from timing import race

DIMS, BLOCK_ROWS, COPY_PERIOD, TOP = 248, 100_000, 100, 20


def run_command(*arguments: object) -> tuple[dict, float, float]:
    """Return the command's result, its seconds, and its peak memory in MB."""
    command, start = [sys.executable, "-m", "pcs_dask", *map(str, arguments), "--json"], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return json.loads(output), time.perf_counter() - start, usage.ru_maxrss / 1000


def make_store(directory: Path, row_count: int) -> Path:
    """Every hundredth row is a noisy copy of the row half a block away."""
    if not (store := directory / f"{row_count}.zarr").exists():
        rng, source = np.random.default_rng(0), directory / "source.npy"
        with source.open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "|i1", "fortran_order": False, "shape": (row_count, DIMS)}
            )
            for _ in range(row_count // BLOCK_ROWS):
                block = np.frombuffer(rng.bytes(BLOCK_ROWS * DIMS), np.int8).reshape(-1, DIMS) // 2
                originals = np.roll(block[1::COPY_PERIOD], BLOCK_ROWS // COPY_PERIOD // 2, axis=0)
                block[::COPY_PERIOD] = originals + rng.integers(-8, 9, originals.shape, np.int8)
                file.write(block)
        run_command("reduce", source, store, "--projection", "pca", "--bytes", 128)
        source.unlink()
    return store


def compare_with_faiss(path: Path) -> None:
    """faiss holds the same codes in memory, without their scales, in one shard a core: one query uses one thread."""
    import faiss

    faiss.omp_set_num_threads(1)
    codes, store, shards = zarr.open_group(path, mode="r")["codes"], open_store(path), []
    query, core_count = np.random.default_rng(1).standard_normal((1, DIMS), np.float32), os.process_cpu_count()
    for rows in np.array_split(np.arange(codes.shape[0]), core_count):
        index = faiss.IndexScalarQuantizer(DIMS, faiss.ScalarQuantizer.QT_4bit_uniform, faiss.METRIC_INNER_PRODUCT)
        index.train(np.float32([[-1], [1]]).repeat(DIMS, axis=1))
        index.add_sa_codes(codes[rows[0] : rows[-1] + 1, 4:])
        shards.append(index)
    scorer = CodeScorer(query[0].astype(float) / np.linalg.norm(query), np.zeros(DIMS, np.float32), 4)
    chunks = np.array_split(codes[:], len(range(0, codes.shape[0], codes.chunks[0])))

    def scan_chunks(shard: int) -> TopRows:
        return reduce(lambda top, rows: scorer.add_chunk(top, rows, 0, None), chunks[shard::core_count], TopRows(TOP))

    def load_and_search(file: str) -> object:
        return faiss.read_index(file).search(query, TOP)

    with ThreadPoolExecutor(core_count) as pool, tempfile.TemporaryDirectory() as scratch:
        list(map(faiss.write_index, shards, files := [f"{scratch}/{shard}" for shard in range(core_count)]))
        find, name = partial(store.find, vector=query, top=TOP), f"{codes.shape[0]:,} rows, {core_count} cores"

        def search_in_memory() -> object:
            return list(pool.map(lambda index: index.search(query, TOP), shards))

        race(f"{name}, both in memory", lambda: list(pool.map(scan_chunks, range(core_count))), search_in_memory, 5)
        race(f"{name}, both from files", find, lambda: list(pool.map(load_and_search, files)), 5)
        race(f"{name}, ours from files, faiss in memory", find, search_in_memory, 5)


def time_find(path: Path) -> None:
    _, seconds, megabytes = zip(*(run_command("find", path, "--id", 54_321) for _ in range(5)), strict=True)
    print(f"find {path.name} --id: {median(seconds):.2f} s, {median(megabytes):.0f} MB", flush=True)


def time_duplicates(path: Path) -> None:
    result, seconds, megabytes = run_command("duplicates", path)
    planted_count = int(path.stem) // COPY_PERIOD
    print(
        f"duplicates {path.name}: {seconds:.1f} s, {megabytes:.0f} MB, {result['groups']:,} of {planted_count:,} groups"
    )


if __name__ == "__main__":
    (directory := Path(sys.argv[1])).mkdir(exist_ok=True)
    parts = sys.argv[2:] or ["command", "duplicates", "find"]
    if "command" in parts:  # Before this process grows: a child's peak memory starts from its parent's.
        for count in (10**6, 10**7):
            time_find(make_store(directory, count))
    if "duplicates" in parts:
        for count in (10**5, 10**6):
            time_duplicates(make_store(directory, count))
    if "find" in parts:
        compare_with_faiss(make_store(directory, 10**7))
