"""Images to vectors or codes on one device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np
from PIL import Image

from pcs_dask.arrays import Array, Floats
from pcs_dask.devices import resolve_device
from pcs_dask.digests import digest
from pcs_dask.errors import RunError
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels.features.mixture import Mixture
from pcs_dask.rows import EmbeddedRows
from pcs_dask.steps.features.networks.embeddings import list_sections
from pcs_dask.steps.features.networks.forward import Runtime, Tensor
from pcs_dask.steps.features.networks.loading import load_runtime
from pcs_dask.steps.features.networks.parameters import MAX_KEPT_TOKEN_BYTES, NetworkParameters
from pcs_dask.steps.features.networks.tokens import TokenEncoder, TokenPooler
from pcs_dask.steps.projections.codes import CodesStep

MAX_CACHED_ENCODERS = 4

_encoders: dict[str, ImageEncoder] = {}
_encoders_lock = threading.Lock()
_kept_tokens: dict[tuple[Runtime, str], Floats] = {}
"""The tokens of the images that a fit sampled on the CPU, until those images are encoded."""


def get_image_encoder(step: FittedStep, device_steps: Sequence[FittedStep], device: str) -> ImageEncoder:
    """Return the process's one encoder for these steps, so that the batches of all its threads can be joined."""
    with _encoders_lock:
        checkpoint = NetworkParameters(**step.parameters).open_checkpoint()
        runtime = load_runtime(checkpoint, device, step.parameters["product_bits"])
        key = digest(id(runtime), [each.digest for each in (step, *device_steps)])
        if key not in _encoders:
            _encoders[key] = ImageEncoder(runtime, step, device_steps)
        if len(_encoders) > MAX_CACHED_ENCODERS:
            del _encoders[next(iter(_encoders))]
        return _encoders[key]


class ImageEncoder:
    def __init__(self, runtime: Runtime, step: FittedStep, device_steps: Sequence[FittedStep] = ()) -> None:
        self._runtime, self._parameters = runtime, NetworkParameters(**step.parameters)
        mixture = Mixture(step.arrays["weights"], step.arrays["means"], step.arrays["variances"])
        self._pooler = TokenPooler(runtime, self._parameters)
        self._token_encoder = TokenEncoder(runtime, self._parameters, mixture)
        self._transforms = [_create_transform(runtime, each) for each in device_steps]
        self._embedding_packers = [
            (section.records, _create_transform(runtime, CodesStep.from_centre(section.centre, section.bits)))
            for section in (list_sections(step) if self._parameters.windows else ())
        ]
        self._encode_batch = runtime.create_batch_function(self._encode_pixels)

    @staticmethod
    def select_device_steps(following: Sequence[FittedStep], device: str) -> list[FittedStep]:
        """Return the first of the `following` steps that a GPU can apply, up to and including the codes."""
        if resolve_device(device) == "cpu":
            return []
        from pcs_dask.steps.features.networks.gpu.steps import DEVICE_STEPS

        packed_count = next((i + 1 for i, step in enumerate(following) if step.packed_bytes), None)
        return list(takewhile(lambda step: step.kind in DEVICE_STEPS, following[:packed_count]))

    def encode_images(self, images: Sequence[Image.Image]) -> Array | EmbeddedRows:
        return self.encode_pixels(resize_images(images, self._runtime, self._parameters))

    def encode_pixels(self, pixels: Array) -> Array | EmbeddedRows:
        is_finite, rows, *embeddings = self._encode_batch(pixels)
        if not is_finite.all():
            raise RunError(
                f"the network {self._parameters.network} gave NaN or infinity. On a GPU its activations may "
                "exceed float16's 65,504: pass --device cpu. Otherwise its weights are corrupt."
            )
        return EmbeddedRows(rows, np.hstack(embeddings)) if embeddings else rows

    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, ...]:
        runtime = self._runtime
        tokens = _kept_tokens.pop((runtime, digest(pixels)), None) if _kept_tokens and runtime.namespace is np else None
        patches, summaries = self._pooler.split_tokens(runtime.encode_pixels(pixels) if tokens is None else tokens)
        rows = self._token_encoder.encode(patches, summaries[:, 0])
        is_finite = runtime.namespace.isfinite(rows.sum(axis=1))
        for transform in self._transforms:
            rows = transform(rows)
        embeddings = (
            pack(summaries[:, records].reshape(-1, self._parameters.dims)).reshape(len(pixels), -1)
            for records, pack in self._embedding_packers
        )
        return is_finite, rows, *embeddings


class TokenSampler:
    """Gives a fit the patch tokens and summaries of its images."""

    def __init__(self, parameters: NetworkParameters, device: str) -> None:
        self._runtime = load_runtime(parameters.open_checkpoint(), device, parameters.product_bits)
        self._parameters, self._pooler = parameters, TokenPooler(self._runtime, parameters)

    def compute_tokens(self, images: Sequence[Image.Image]) -> tuple[Array, ...]:
        return self._runtime.create_batch_function(self._encode_pixels)(
            resize_images(images, self._runtime, self._parameters)
        )

    def _encode_pixels(self, pixels: Tensor) -> tuple[Tensor, ...]:
        tokens = self._runtime.encode_pixels(pixels)
        if self._runtime.namespace is np:
            _kept_tokens[self._runtime, digest(pixels)] = tokens
            for key in list(_kept_tokens)[: -max(MAX_KEPT_TOKEN_BYTES // tokens.nbytes, 1)]:
                _kept_tokens.pop(key, None)
        return self._pooler.split_tokens(tokens)


def resize_images(images: Sequence[Image.Image], runtime: Runtime, parameters: NetworkParameters) -> Array:
    """Return uint8 pixels of shape (images, side, side, 3)."""
    side, resampling = runtime.architecture.side, Image.Resampling[parameters.resampling.upper()]
    resized = (image.resize((side, side), resampling) for image in images)
    rows = bytearray().join((image if image.mode == "RGB" else image.convert("RGB")).tobytes() for image in resized)
    return np.frombuffer(rows, np.uint8).reshape(-1, side, side, 3)


def _create_transform(runtime: Runtime, step: FittedStep) -> Callable[[Tensor], Tensor]:
    if runtime.namespace is np:
        return CodesStep(step).transform
    from pcs_dask.steps.features.networks.gpu.steps import DEVICE_STEPS

    return DEVICE_STEPS[step.kind](runtime, step)
