"""How many resized copies `duplicates` finds among VOC's photos, and how many other groups it reports.

python benchmarks/copies.py VOC2007. Every val photo gets a copy at 60% of its size and JPEG quality 70.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from codes import pcs_dask


def main(voc: Path, directory: Path) -> None:
    photos, names = directory / "photos", (voc / "ImageSets/Main/val.txt").read_text().split()
    shutil.copytree(voc / "JPEGImages", photos)
    for name in names:
        with Image.open(photos / f"{name}.jpg") as image:
            image.resize((int(0.6 * image.width), int(0.6 * image.height))).save(
                photos / f"{name}-copy.jpg", quality=70
            )
    row_count = pcs_dask("extract", photos, directory / "x.zarr", "--features", "pixels")["rows"]
    start, groups = time.perf_counter(), {}
    for row in pcs_dask("duplicates", directory / "x.zarr")["duplicates"]:
        groups.setdefault(row["group"], []).append(row["id"].removesuffix(".jpg"))
    found_count = sum(f"{name}-copy" in group for group in groups.values() for name in group)
    other_groups = [group for group in groups.values() if len({name.removesuffix("-copy") for name in group}) > 1]
    print(
        f"{found_count:,} of {len(names):,} copies among {row_count:,} images, in {time.perf_counter() - start:.1f} s"
    )
    print(f"groups that join different photos: {other_groups}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
