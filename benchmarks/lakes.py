"""What reading tar shards, Parquet and a manifest costs beside a directory, and the requests of a shard on S3.

python benchmarks/lakes.py [IMAGES]. It takes VOC's photos from PCS_DASK_DATA. Each turn starts with an empty index
cache, opens the source, and reads and decodes every image in the tasks that `extract` would make, in one thread.
"""

import io
import os
import shutil
import sys
import tarfile
import tempfile
import time
from itertools import batched
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq

from pcs_dask import Job
from pcs_dask.commands.extract import extract
from pcs_dask.engine.selection import InSplit, iterate_selections
from pcs_dask.engine.session import Session
from pcs_dask.rows import TASK_WORK_BYTES
from pcs_dask.stages.inputs import open_input
from pcs_dask.storage.location import Location

SHARD_IMAGES, GROUP_ROWS, TURNS, MAX_RATIO = 1000, 100, 5, 1.1
"""Hugging Face writes images in row groups of 100."""


def write_containers(root: Path, paths: list[Path]) -> list[str]:
    for name in ("directory", "tars", "parquet"):
        (root / name).mkdir(parents=True)
    for number, shard in enumerate(batched(paths, SHARD_IMAGES, strict=False)):
        images = [{"bytes": path.read_bytes(), "path": path.name} for path in shard]
        table = pa.table({"image": images, "label": [1] * len(images)})
        pq.write_table(table, root / f"parquet/{number:05}.parquet", row_group_size=GROUP_ROWS)
        with tarfile.open(root / f"tars/{number:05}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for path, image in zip(shard, images, strict=True):
                shutil.copy(path, root / "directory")
                for name, data in ((path.name, image["bytes"]), (f"{path.stem}.cls", b"1")):
                    (info := tarfile.TarInfo(name)).size = len(data)
                    tar.addfile(info, io.BytesIO(data))
    (root / "manifest.csv").write_text("\n".join(["path", *(f"directory/{path.name}" for path in paths)]))
    return ["directory", "tars", "parquet", "manifest.csv"]


def measure_cpu_seconds(path: Path, image_count: int) -> float:
    with tempfile.TemporaryDirectory() as os.environ["PCS_DASK_CACHE"], Session() as session:
        start = time.process_time()
        source = open_input(Location.from_path(path), Job(), session)
        tasks = [
            task
            for rows in iterate_selections(source, InSplit())
            for task in rows.rows.split_into_parts(TASK_WORK_BYTES)
        ]
        assert sum(len(batch.values) for task in tasks for batch in task.iterate_batches()) == image_count
        return time.process_time() - start


def count_s3_requests(scratch: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from mock_storage import serve_objects

    with serve_objects(scratch, is_s3=True) as server:
        os.environ |= {"AWS_ENDPOINT_URL": server.url, "AWS_EC2_METADATA_DISABLED": "true"}
        os.environ |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        os.environ["PCS_DASK_CACHE"] = str(scratch / "cache")
        for name, shard in (("tars", "00000.tar"), ("parquet", "00000.parquet")):
            with Session(job := Job(features="pixels", size="32x32", workers=1)) as session:
                extract(
                    Location(f"s3://data/{name}/0000[0].*"), Location.from_path(scratch / f"{name}.zarr"), job, session
                )
            size, count = (
                (scratch / "data" / name / shard).stat().st_size,
                sum(path.endswith(shard) for _, path in server.requests),
            )
            print(f"extract {shard} of {size / 1e6:.0f} MB from S3: {count} requests", flush=True)


def main(image_count: int = 2000) -> None:
    paths = sorted(Path(os.environ["PCS_DASK_DATA"], "VOC2007/JPEGImages").glob("*.jpg"))[:image_count]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "data")
        seconds = {name: [] for name in write_containers(root, paths)}
        for _ in range(TURNS):
            for name, samples in seconds.items():
                samples.append(measure_cpu_seconds(root / name, len(paths)))
        for name, samples in seconds.items():
            ratio = median(own / base for own, base in zip(samples, seconds["directory"], strict=True))
            verdict = "" if ratio <= MAX_RATIO else f", above the target of {MAX_RATIO}"
            print(f"{name}: {1000 * median(samples) / len(paths):.2f} ms an image, {ratio:.2f}x{verdict}", flush=True)
        count_s3_requests(Path(scratch))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
