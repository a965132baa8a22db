"""Images to Fisher vectors: fit the PCA and the mixture on sampled descriptors, then encode."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from pcs_dask.arrays import Digests, Floats
from pcs_dask.engine.executor import Executor
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels.features import fisher
from pcs_dask.kernels.features.mixture import Mixture, Moments
from pcs_dask.options.base import Settings, validate_no_stray_options
from pcs_dask.rows import Rows
from pcs_dask.sources.images.decoding import DecodedImage
from pcs_dask.steps.base import Cost, FeatureStep, Step
from pcs_dask.steps.features.presets import PRESETS, FisherParameters
from pcs_dask.steps.features.vocabulary import count_descriptors_per_image, fit_mixture, split_sample


class FisherStep(FeatureStep):
    """Dense SIFT. Version 1 also stored DINOv2 under this kind, with the descriptor "patch-tokens"."""

    kind = "fisher"

    @classmethod
    def plan(cls, images: Rows, settings: Settings) -> FittedStep:  # noqa: ARG003
        validate_no_stray_options(settings, ("size", "lighting"), "features other than pixels")
        validate_no_stray_options(settings, ("network",), "features other than dinov2 and siglip2")
        preset = PRESETS[settings["features"]]
        parameters = replace(preset, gaussians=settings.get("gaussians") or preset.gaussians)
        return FittedStep(cls.kind, parameters.width, asdict(parameters), {})

    @classmethod
    def fit(cls, images: Rows, settings: Settings, executor: Executor, device: str) -> FittedStep:  # noqa: ARG003
        return fit_encoder(
            images, FisherParameters(**cls.plan(images, settings).parameters), settings["seed"], executor
        )

    def transform(self, values: Sequence[DecodedImage]) -> Floats:
        return self._network_step.transform(values) if self._network_step else self._encoder(values)

    def estimate_cost(self) -> Cost:
        return self._network_step.estimate_cost() if self._network_step else super().estimate_cost()

    def get_settings(self) -> Settings:
        return {"gaussians": self.fitted.parameters["gaussians"]}

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.fitted)

    @cached_property
    def _network_step(self) -> Step | None:
        if self.fitted.parameters["descriptor"]["kind"] != "patch-tokens":
            return None
        from pcs_dask.steps.features.networks.step import NetworkStep

        return NetworkStep.from_version_1(self.fitted, self.device)


class Encoder:
    def __init__(self, step: FittedStep) -> None:
        self._parameters = FisherParameters(**step.parameters)
        self._width = step.width
        self._pyramid = fisher.Pyramid.from_layouts(self._parameters.regions)
        self._mixture = Mixture(step.arrays["weights"], step.arrays["means"], step.arrays["variances"])
        self._axes = step.arrays.get("pca_axes")
        if self._axes is not None:
            self._offset = step.arrays["pca_mean"] @ self._axes

    def __call__(self, images: Sequence[DecodedImage]) -> Floats:
        parameters, membership = self._parameters, self._pyramid.membership
        out = np.empty((len(images), self._width), np.float32)
        for row, image in zip(out, images, strict=True):
            moments = Moments(self._mixture, membership.shape[1], parameters.min_posterior)
            for descriptors, cells, repeats in parameters.describer.generate_tiles(image, self._pyramid):
                moments.add(self._project(descriptors), cells, repeats)
            regions = fisher.compute_gradients(
                membership @ moments.mass, np.tensordot(membership, moments.sums, 1), self._mixture
            )
            row[:] = fisher.normalise(regions, parameters.power, parameters.gaussian_power)
        return out

    def _project(self, descriptors: Floats) -> Floats:
        if self._axes is None:
            return descriptors
        projected: Floats = descriptors @ self._axes
        projected -= self._offset
        return projected


def fit_encoder(images: Rows, parameters: FisherParameters, seed: int, executor: Executor) -> FittedStep:
    rng = np.random.default_rng(seed)
    groups = split_sample(images, parameters.sampled_images, rng)
    per_image = count_descriptors_per_image(parameters.gaussians, groups)
    with executor.track_progress("sample descriptors", groups) as parts:
        samples = executor.hold("extract-sample", _sample_descriptors, parts, parameters, per_image, seed)
    scatters, content_hashes = zip(*executor.map("extract-scatter", _compute_scatter, samples), strict=True)
    mean, axes, variances = _compute_principal_axes(np.sum(scatters, axis=0), parameters)
    arrays = {"pca_mean": mean, "pca_axes": axes} if parameters.pca_dims else {}
    shards = executor.hold("extract-project", _project_sample, samples, arrays)
    del samples
    mixture = fit_mixture(shards, parameters.gaussians, variances, rng, executor)
    return FittedStep(
        FisherStep.kind, parameters.width, asdict(parameters), arrays | asdict(mixture), np.concatenate(content_hashes)
    )


@dataclass(frozen=True)
class _Sample:
    descriptors: Floats
    content_hashes: Digests


def _sample_descriptors(images: Rows, parameters: FisherParameters, per_image: int, seed: int) -> _Sample:
    rng = np.random.default_rng([seed, images.positions[0]])
    describer, whole_image = parameters.describer, fisher.Pyramid.from_layouts([(1, 1)])
    sampled = [np.empty((0, describer.dims), np.float32)]
    content_hashes = []
    for batch in images.iterate_batches():
        content_hashes.append(batch.content_hashes[batch.valid_mask])
        for image in batch.values:
            tiles = [
                np.repeat(tile.descriptors, tile.repeats, axis=0)
                for tile in describer.generate_tiles(image, whole_image, share=min(1, per_image / 3000))
            ]
            sampled.append(rng.permutation(np.vstack([sampled[0], *tiles]))[:per_image].copy())
    return _Sample(np.vstack(sampled), np.concatenate(content_hashes))


def _compute_scatter(sample: _Sample) -> tuple[Floats, Digests]:
    """Return the sum of [x, 1] [x, 1]^T, which holds the count, the mean and the covariance."""
    padded = np.pad(sample.descriptors.astype(float), ((0, 0), (0, 1)), constant_values=1)
    return padded.T @ padded, sample.content_hashes


def _compute_principal_axes(scatter: Floats, parameters: FisherParameters) -> tuple[Floats, Floats, Floats]:
    count = int(scatter[-1, -1])
    mean = scatter[-1, :-1] / max(count, 1)
    covariance = scatter[:-1, :-1] / max(count, 1) - np.outer(mean, mean)
    if count < 2 * parameters.gaussians or covariance.trace() < 1e-9:
        raise InputError(
            f"the training images give {count:,} descriptors, too few or too alike to fit {parameters.gaussians} "
            "Gaussians. They are unreadable, blank or tiny; add images, or lower --gaussians."
        )
    variances, axes = (values[..., ::-1][..., : parameters.pca_dims] for values in np.linalg.eigh(covariance))
    return mean.astype(np.float32), np.ascontiguousarray(axes, np.float32), variances


def _project_sample(sample: _Sample, pca: dict[str, Floats]) -> Floats:
    return (sample.descriptors - pca["pca_mean"]) @ pca["pca_axes"] if pca else sample.descriptors
