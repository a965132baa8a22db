"""The bare network on one core in each candidate runtime: milliseconds an image, and the tokens' error.

python benchmarks/network_runtimes.py IMAGE_DIRECTORY NETWORK [CANDIDATE...]
Besides the extra `deep`, it needs `pip install onnx onnxruntime` and `pip install --no-deps openvino`; without its
dependencies OpenVINO has no telemetry.
"""

import os
import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from threadpoolctl import threadpool_limits
from transformers import AutoModel, SiglipVisionModel

from pcs_dask.steps.features.networks.checkpoint import Checkpoint
from pcs_dask.steps.features.networks.cpu import Float32Runtime
from pcs_dask.steps.features.networks.loading import load_runtime
from pcs_dask.steps.features.networks.towers import PIXEL_STATISTICS, Architecture

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
IMAGE_COUNT, REPEATS = 4, 2


class PerTokenInt8(Float32Runtime):
    """Simulates int8 with a scale for each token and output, and SmoothQuant's for each input. Its time is void."""

    def multiply(self, tokens, name):
        weight = self.arrays[f"{name}.weight"]
        balance = np.sqrt(np.abs(tokens).max(axis=(0, 1)) / np.abs(weight).max(axis=0)) + 1e-9
        return round_rows(tokens / balance) @ round_rows(weight * balance).T + self.arrays[f"{name}.bias"]


def round_rows(rows):
    scales = np.abs(rows).max(axis=-1, keepdims=True) / 127 + 1e-30
    return np.rint(rows / scales) * scales


class Tokens(torch.nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        family = Architecture.from_checkpoint(checkpoint).family
        model_class = SiglipVisionModel if family == "siglip2" else AutoModel
        self.model = model_class.from_pretrained(checkpoint.directory, dtype=torch.float32)
        self.means, self.deviations = torch.tensor(PIXEL_STATISTICS[family])

    def forward(self, pixels):
        return self.model(((pixels / 255 - self.means) / self.deviations).permute(0, 3, 1, 2)).last_hidden_state


def list_candidates(checkpoint, pixels, directory):
    """Return, by name, a function that prepares the function from pixels to tokens."""
    network = Tokens(checkpoint).eval()

    def prepare_torch(is_bfloat16=False, is_compiled=False):
        function = torch.compile(network, options={"freezing": True}) if is_compiled else network

        def compute_tokens(batch):
            with torch.no_grad(), torch.autocast("cpu", enabled=is_bfloat16):
                return function(torch.from_numpy(batch)).float().numpy()

        return compute_tokens

    @cache
    def export_onnx():
        path = directory / "float32.onnx"
        torch.onnx.export(network, (torch.from_numpy(pixels[:1]).float(),), path, input_names=["pixels"], dynamo=False)
        return path

    def prepare_onnx_runtime(is_int8=False):
        import onnxruntime
        from onnxruntime.quantization import quantize_dynamic

        path, options = export_onnx(), onnxruntime.SessionOptions()
        if is_int8:
            quantize_dynamic(path, path := directory / "int8.onnx", ["MatMul"], per_channel=True, reduce_range=True)
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        return partial(map_images, lambda image: session.run(None, {"pixels": image.astype(np.float32)})[0])

    def prepare_openvino(precision):
        import openvino

        options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
        model = openvino.Core().compile_model(export_onnx(), "CPU", options)
        return partial(map_images, lambda image: model(image.astype(np.float32))[0])

    def prepare_int8_simulation():
        runtime = load_runtime(checkpoint, "cpu", 32)
        return PerTokenInt8(runtime.architecture, runtime.arrays).encode_pixels

    return {
        "torch-float32": prepare_torch,
        "ours": lambda: partial(map_images, load_runtime(checkpoint, "cpu").encode_pixels),
        "torch-bfloat16": partial(prepare_torch, is_bfloat16=True),
        "compiled-float32": partial(prepare_torch, is_compiled=True),
        "compiled-bfloat16": partial(prepare_torch, is_bfloat16=True, is_compiled=True),
        "onnxruntime-float32": prepare_onnx_runtime,
        "onnxruntime-int8": partial(prepare_onnx_runtime, is_int8=True),
        "openvino-float32": partial(prepare_openvino, "f32"),
        "openvino-bfloat16": partial(prepare_openvino, "bf16"),
        "simulated-int8": prepare_int8_simulation,
    }


def map_images(function, pixels):
    return np.concatenate([function(image) for image in pixels[:, None]])


def main(images, network, *names):
    torch.set_num_threads(1)
    checkpoint, paths = Checkpoint.open(network), sorted(Path(images).glob("*.jpg"))[:IMAGE_COUNT]
    pixels = np.stack([Image.open(path).convert("RGB").resize((224, 224)) for path in paths])
    with threadpool_limits(1), tempfile.TemporaryDirectory() as directory:
        candidates = list_candidates(checkpoint, pixels, Path(directory))
        expected = candidates["torch-float32"]()(pixels)
        for name in names or candidates:
            function, seconds = candidates[name](), []
            tokens = function(pixels)
            for _ in range(REPEATS):
                start = time.process_time()
                function(pixels)
                seconds.append(time.process_time() - start)
            error = np.mean(np.linalg.norm(tokens - expected, axis=2) / np.linalg.norm(expected, axis=2))
            print(f"{network} {name}: {1000 * min(seconds) / IMAGE_COUNT:.0f} ms, error {error:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
