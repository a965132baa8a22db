"""The cost of the local cluster's TLS on a whole `reduce` command, start-up included."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

ROW_COUNT, WIDTH, REPEAT_COUNT = 4096, 65_536, 4


def run_reduce(protocol: str, directory: str) -> None:
    from pcs_dask.cli.main import run_command
    from pcs_dask.engine.cluster import startup

    make_cluster = startup.LocalCluster
    startup.LocalCluster = lambda **options: make_cluster(**options | {"security": protocol == "tls" or None})
    options = ["--dims", "4096", "--workers", "2", "--overwrite"]
    sys.exit(run_command(["reduce", f"{directory}/x.npy", f"{directory}/y.zarr", *options]))


def measure_reduce(protocol: str, directory: str) -> tuple[float, float]:
    """Return the wall time and the CPU time of all processes, in seconds."""
    start, cpu_start = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([sys.executable, __file__, protocol, directory], check=True, capture_output=True)
    return time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        rows = np.lib.format.open_memmap(Path(directory, "x.npy"), "w+", np.float32, (ROW_COUNT, WIDTH))
        rows.reshape(-1, 256, WIDTH)[:] = np.random.default_rng(0).standard_normal((256, WIDTH), np.float32)
        rows.flush()
        measure_reduce("tcp", directory)  # Compiles the kernels.
        timings = {"tcp": [], "tls": []}
        for protocol in ["tcp", "tls", "tls", "tcp"] * (REPEAT_COUNT // 2):
            timings[protocol].append(measure_reduce(protocol, directory))
    for protocol, pairs in timings.items():
        wall, cpu = zip(*pairs, strict=True)
        print(f"{protocol}: {median(wall):.2f} s ({min(wall):.2f} to {max(wall):.2f}), {median(cpu):.2f} s of CPU")


if __name__ == "__main__":
    run_reduce(*sys.argv[1:]) if sys.argv[1:] else main()
