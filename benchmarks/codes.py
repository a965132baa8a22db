"""mAP against bytes an image, through the commands.

python benchmarks/codes.py FEATURES.zarr VOC2007, where the store comes from `pcs-dask extract`.
Everything is fitted on train and scored on val.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = ("", "--bytes 10KiB", "--bytes 5KiB", "--bytes 5KiB --bits 32", "--bytes 1KiB")


def pcs_dask(*arguments: object) -> dict:
    command = [sys.executable, "-m", "pcs_dask", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout)


def score(vectors: Path, labels: str, model: Path, *options: object) -> float:
    pcs_dask("train", vectors, model, "--labels", labels, *options)
    return pcs_dask("evaluate", model, vectors, "--labels", labels, *options)["map"]


def main(features: Path, labels: str, directory: Path) -> None:
    print(f"unreduced: mAP {score(features, labels, directory / 'model'):.4f}", flush=True)
    for number, size in enumerate(SIZES):
        store, start = directory / f"{number}.zarr", time.perf_counter()
        result = pcs_dask("reduce", features, store, *size.split())
        seconds = time.perf_counter() - start
        stored = sum(f.stat().st_size for f in store.rglob("*") if f.is_file() and "steps" not in f.parts)
        print(
            f"{size or 'default'}: {result['dims']} x {result['bits']} bits, {stored / result['rows']:.0f} "
            f"bytes an image on disk, mAP {score(store, labels, directory / f'model-{number}'):.4f}, "
            f"whole command {seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2], Path(scratch))
