"""`extract` and `run` with a network, against transformers in float32 with batches of 16.

python benchmarks/network_extract.py IMAGE_DIRECTORY FEATURES IMAGE_COUNT [--network NETWORK] [--sides SIDE...]
Each side is a whole process that loads the network and uses every core, with its files in the page cache.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

PEER_BATCH_IMAGES = 16


def run_transformers(images: Path, features: str, network: str) -> None:
    """A batch on each core, which is faster than every core on one batch."""
    import torch
    from transformers import AutoModel, SiglipVisionModel

    model = (SiglipVisionModel if features == "siglip2" else AutoModel).from_pretrained(network, dtype=torch.float32)

    @torch.inference_mode()
    def embed_images(paths: tuple[Path, ...]) -> np.ndarray:
        torch.set_num_threads(1)
        pixels = np.stack([Image.open(path).convert("RGB").resize((224, 224)) for path in paths])
        return model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1).pooler_output.numpy()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        batches = batched(sorted(images.glob("*.jpg")), PEER_BATCH_IMAGES)  # noqa: B911
        np.save(images.parent / "pooled.npy", np.vstack(list(pool.map(embed_images, batches))))


def time_process(*arguments: object) -> tuple[float, float]:
    """Return wall and CPU seconds."""
    start, cpu_start = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_start


def link_images(source: Path, target: Path, count: int) -> Path:
    target.mkdir()
    for index, path in enumerate(islice(cycle(sorted(source.glob("*.jpg"))), count)):
        (target / f"{index:06d}.jpg").symlink_to(path.absolute())
    return target


def main(options: argparse.Namespace, directory: Path) -> None:
    from pcs_dask.steps.features.networks.checkpoint import Checkpoint
    from pcs_dask.steps.features.networks.parameters import DEFAULT_NETWORKS

    network = options.network or DEFAULT_NETWORKS[options.features]
    ours = ("--features", options.features, "--network", network, "--device", "cpu")
    first_images = link_images(options.images, directory / "first", 2)  # Compiles the kernels, converts the weights.
    time_process("-m", "pcs_dask", "extract", first_images, directory / "first.zarr", *ours)
    images = link_images(options.images, directory / "images", options.count)
    commands = {
        "extract": ("-m", "pcs_dask", "extract", images, directory / "features.zarr", *ours),
        "transformers": (
            __file__,
            images,
            options.features,
            0,
            "--network",
            Checkpoint.open(network).directory,
            "--peer",
        ),
        "run": ("-m", "pcs_dask", "run", images, directory / "out", "--labels", "none", *ours),
    }
    seconds = {}
    for side in ("extract", *options.sides):
        seconds[side] = wall, cpu = time_process(*commands[side])
        ratios = f"{wall / seconds['extract'][0]:.2f}x and {cpu / seconds['extract'][1]:.2f}x those of extract"
        print(
            f"{options.features}, {options.count} images, {side}: {wall:.1f} s, {cpu:.1f} CPU s; {ratios}", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("features", choices=("dinov2", "siglip2"))
    parser.add_argument("count", type=int)
    parser.add_argument("--network")
    parser.add_argument("--sides", nargs="*", default=("transformers", "run"))
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    if (parsed := parser.parse_args()).peer:
        run_transformers(parsed.images, parsed.features, parsed.network)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(parsed, Path(scratch))
