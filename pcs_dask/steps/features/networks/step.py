"""The feature step: the Fisher vector of a network's patch tokens, followed by its summary of the whole image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from pcs_dask.arrays import Array, Digests, Floats
from pcs_dask.devices import may_use_gpu
from pcs_dask.engine.executor import Executor
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedStep
from pcs_dask.options.base import Settings, validate_no_stray_options
from pcs_dask.rows import EmbeddedRows, Rows
from pcs_dask.sources.images.decoding import DecodedImage
from pcs_dask.steps.base import Cost, FeatureStep, Step
from pcs_dask.steps.features.networks.encoder import ImageEncoder, TokenSampler, get_image_encoder
from pcs_dask.steps.features.networks.parameters import NetworkParameters
from pcs_dask.steps.features.vocabulary import count_descriptors_per_image, fit_mixture, split_sample
from pcs_dask.text import MIB

ACTIVATION_BYTES = 96 * MIB
"""One batch's pixels and activations, and the hub's libraries."""


class NetworkStep(FeatureStep):
    kind = "network"
    supports_gpu = True

    def __init__(self, fitted: FittedStep, device: str = "auto") -> None:
        super().__init__(fitted, device)
        self._parameters = NetworkParameters(**fitted.parameters)
        self._absorbed: list[FittedStep] = []
        self._encoder: ImageEncoder | None = None

    @classmethod
    def from_version_1(cls, fitted: FittedStep, device: str) -> NetworkStep:
        parameters = asdict(NetworkParameters.from_version_1(fitted.parameters))
        return cls(replace(fitted, kind=cls.kind, parameters=parameters), device)

    @classmethod
    def plan(cls, images: Rows, settings: Settings) -> FittedStep:  # noqa: ARG003
        validate_no_stray_options(settings, ("size", "lighting"), "features other than pixels")
        parameters = NetworkParameters.from_preset(
            settings["features"], settings.get("network"), settings.get("gaussians")
        )
        return FittedStep(cls.kind, parameters.width, asdict(parameters), {})

    @classmethod
    def fit(cls, images: Rows, settings: Settings, executor: Executor, device: str) -> FittedStep:
        step, rng = cls.plan(images, settings), np.random.default_rng(settings["seed"])
        parameters = NetworkParameters(**step.parameters)
        groups = split_sample(images, parameters.sampled_images, rng)
        per_image = count_descriptors_per_image(parameters.gaussians, groups)
        with executor.track_progress("sample descriptors", groups) as parts:
            samples = executor.hold(
                "extract-sample", _sample_tokens, parts, parameters, device, per_image, settings["seed"]
            )
        sums, summaries, content_hashes = zip(*executor.map("extract-scatter", _summarise_sample, samples), strict=True)
        count, first, second = np.sum(sums, axis=0)
        if count[0] < 2 * parameters.gaussians:
            raise InputError(
                f"the training images give {count[0]:,.0f} tokens, too few to fit {parameters.gaussians} Gaussians. "
                "Add readable images, or lower --gaussians."
            )
        shards = executor.hold("extract-project", _get_tokens, samples)
        arrays = asdict(fit_mixture(shards, parameters.gaussians, second / count - (first / count) ** 2, rng, executor))
        if parameters.windows:
            means = np.concatenate(summaries).mean(axis=0)
            arrays["embedding_centres"] = np.stack([means[0], means[1:].mean(axis=0)])
        return replace(step, arrays=arrays, fitted_on=np.concatenate(content_hashes))

    def transform(self, values: Sequence[DecodedImage]) -> Array | EmbeddedRows:
        self._encoder = self._encoder or get_image_encoder(self.fitted, self._absorbed, self.device)
        return self._encoder.encode_images(values)

    def absorb(self, following: Sequence[Step]) -> int:
        self._absorbed = ImageEncoder.select_device_steps([step.fitted for step in following], self.device)
        return len(self._absorbed)

    def estimate_cost(self) -> Cost:
        """Mapped weights count in each worker's resident memory, though a machine holds them once."""
        uses_gpu = may_use_gpu(self.device)
        network_bytes = ACTIVATION_BYTES + self._parameters.estimate_bytes(uses_gpu)
        return Cost(super().estimate_cost().memory_bytes + network_bytes, uses_gpu=uses_gpu)

    def get_settings(self) -> Settings:
        return {"gaussians": self._parameters.gaussians}


@dataclass(frozen=True)
class _Sample:
    tokens: Floats
    summaries: Floats
    content_hashes: Digests


def _sample_tokens(images: Rows, parameters: NetworkParameters, device: str, per_image: int, seed: int) -> _Sample:
    rng, sampler = np.random.default_rng([seed, images.positions[0]]), TokenSampler(parameters, device)
    tokens = [np.empty((0, parameters.dims), np.float32)]
    summaries, content_hashes = [np.empty((0, 1 + len(parameters.windows), parameters.dims), np.float32)], []
    for batch in images.iterate_batches():
        content_hashes.append(batch.content_hashes[batch.valid_mask])
        if batch.values:
            patches, batch_summaries = sampler.compute_tokens(batch.values)
            tokens += [image[rng.permutation(len(image))[:per_image]] for image in patches]
            summaries.append(batch_summaries)
    return _Sample(np.concatenate(tokens), np.concatenate(summaries), np.concatenate(content_hashes))


def _summarise_sample(sample: _Sample) -> tuple[Floats, Floats, Digests]:
    """Return the sums of the tokens' powers 0, 1 and 2, with the sample's small fields."""
    sums = np.stack([(sample.tokens**power).sum(axis=0, dtype=float) for power in range(3)])
    return sums, sample.summaries, sample.content_hashes


def _get_tokens(sample: _Sample) -> Floats:
    return sample.tokens
