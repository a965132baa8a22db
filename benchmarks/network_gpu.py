"""JPEG files to 1 KiB codes on a GPU, against a DataLoader on every core that feeds transformers.

python benchmarks/network_gpu.py IMAGE_DIRECTORY FEATURES [NETWORK]. The images are repeated up to IMAGE_COUNT. Every
side is timed warm, without loading the network or starting workers.
"""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, SiglipVisionModel

from pcs_dask.devices import GPU_THREADS_PER_CORE
from pcs_dask.engine.executor import threads
from pcs_dask.progress import Reporter
from pcs_dask.rows import Batch, Rows, drop_embeddings
from pcs_dask.sources.images.decoding import decode_image
from pcs_dask.steps.features.networks.parameters import NetworkParameters
from pcs_dask.steps.features.networks.step import NetworkStep
from pcs_dask.steps.features.networks.towers import PIXEL_STATISTICS
from pcs_dask.steps.pipeline import Pipeline
from pcs_dask.steps.projections.pcs import PcsStep, default_blocks, fit_projection

IMAGE_COUNT, BATCH_IMAGES, PEER_BATCH_IMAGES, CODE_DIMS = 24_576, 8, 128, 4080
CORE_COUNT = len(os.sched_getaffinity(0))


class JpegFiles(torch.utils.data.Dataset):
    """The peer's data set, which leaves scaling the pixels to the GPU, and our reader."""

    def __init__(self, paths, resampling):
        self.paths, self.resampling = paths, resampling

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.array(Image.open(self.paths[index]).convert("RGB").resize((224, 224), self.resampling))

    def read(self, positions):
        for batch in np.split(positions, range(BATCH_IMAGES, len(positions), BATCH_IMAGES)):
            yield Batch(
                [decode_image(self.paths[index].read_bytes()) for index in batch], np.zeros(len(batch), np.uint64)
            )


def measure_rate(function):
    """Return images a second, at the better of two passes after a first."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return IMAGE_COUNT / min(seconds[1:])


def encode_rows(rows, pipeline, executor):
    def encode_part(part):
        return np.vstack([drop_embeddings(pipeline(batch.values)) for batch in part.iterate_batches()])

    return np.vstack(
        list(executor.map("encode", encode_part, [rows[part] for part in rows.split_into_slices(BATCH_IMAGES)]))
    )


@torch.inference_mode()
def measure_peers(files, features, directory):
    model = (SiglipVisionModel if features == "siglip2" else AutoModel).from_pretrained(directory).cuda()
    means, deviations = torch.tensor(PIXEL_STATISTICS[features], device="cuda")
    options = {"num_workers": CORE_COUNT, "pin_memory": True, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(files, PEER_BATCH_IMAGES, **options, multiprocessing_context="fork")

    def embed_batches(batches):
        inputs = ((batch.cuda(non_blocking=True) / 255 - means) / deviations for batch in batches)
        return torch.cat([model(x.permute(0, 3, 1, 2).to(model.dtype)).pooler_output for x in inputs]).cpu()

    rates = {"DataLoader alone": measure_rate(lambda: sum(map(len, loader)))}
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        model.to(dtype)
        rates[f"DataLoader, {name}"] = measure_rate(lambda: embed_batches(loader))
    resident = [next(iter(loader)).cuda()] * (IMAGE_COUNT // PEER_BATCH_IMAGES)
    return rates | {"bare network, bfloat16": measure_rate(lambda: embed_batches(resident))}


def main(images, features, network=None):
    paths, parameters = sorted(Path(images).glob("*.jpg")), NetworkParameters.from_preset(features, network)
    files = JpegFiles(
        [paths[i % len(paths)] for i in range(IMAGE_COUNT)], Image.Resampling[parameters.resampling.upper()]
    )
    rates = measure_peers(files, features, parameters.open_checkpoint().directory)
    rows = Rows(files, np.arange(IMAGE_COUNT), 0)
    sample = rows[: min(len(paths), 256)]
    with threads(GPU_THREADS_PER_CORE * CORE_COUNT, 2**32, Reporter()) as executor:
        step = NetworkStep.fit(sample, {"features": features, "network": network, "seed": 0}, executor, "cuda")
        encoder = Pipeline((step,), None, "cuda")
        on_gpu, on_cpu = (encode_rows(sample, replace(encoder, device=name), executor) for name in ("cuda", "cpu"))
        projection = fit_projection(on_gpu.mean(axis=0), CODE_DIMS, default_blocks(CODE_DIMS), seed=0)
        pipeline = replace(encoder, steps=(step, projection, PcsStep(projection).fit_codes(on_gpu.mean(axis=0), 2)))
        ours = measure_rate(lambda: encode_rows(rows, pipeline, executor))
    cosines = np.vecdot(on_gpu, on_cpu) / np.linalg.norm(on_gpu, axis=1) / np.linalg.norm(on_cpu, axis=1)
    print(f"{features} on {torch.cuda.get_device_name()} and {CORE_COUNT} cores: {ours:,.0f} images a second")
    print(f"  cosine to the CPU's vectors: mean {cosines.mean():.5f}, least {cosines.min():.5f} of {len(cosines)}")
    for name, rate in rates.items():
        print(f"  {name}: {rate:,.0f} a second; ours is {ours / rate:.2f}x", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
