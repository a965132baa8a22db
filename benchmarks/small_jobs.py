"""Commands that should answer at once, as whole processes. Needs PCS_DASK_DATA."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import synthetic


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pcs_dask", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def main(directory: Path) -> None:
    caltech, run = Path(os.environ["PCS_DASK_DATA"], "caltech-101"), directory / "run"
    for name in ("airplanes", "Faces", "watch"):
        shutil.copytree(caltech / name, directory / "photos" / name)
    seconds("run", directory / "photos", run)
    synthetic.write(directory, 1250, 20_000)
    photo = min(Path(os.environ["PCS_DASK_DATA"], "VOC2007/JPEGImages").iterdir())
    jobs = {
        "--help": lambda _: ("--help",),
        "status": lambda _: ("status", run),
        "predict on one photo": lambda _: ("predict", run, photo),
        "reduce of 100 MB": lambda n: ("reduce", directory / "vectors.zarr", directory / f"{n}.zarr"),
        "run with nothing new": lambda _: ("run", directory / "photos", run),
    }
    for name, job in jobs.items():
        print(f"{name}: {median([seconds(*job(n)) for n in range(4)][1:]):.2f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
