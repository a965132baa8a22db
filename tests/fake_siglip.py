"""A text-aligned feature step without a network. Its images are 3 x 3 tiles, and a tile's red value names an object."""

import re
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from pcs_dask.fitted import FittedStep
from pcs_dask.kernels import codes
from pcs_dask.rows import EmbeddedRows
from pcs_dask.steps import registry
from pcs_dask.steps.base import FeatureStep

DIMS, TILE_PIXELS = 128, 4
OBJECTS = ["wall", "cat", "dog", "bus", "pizza", "lamp", "rex", "plush"]
SYNONYMS = {"feline": "cat", "kitty": "cat", "coach": "bus"}
TEMPLATE_WORDS = {"a", "photo", "of", "there", "is", "in", "the", "scene"}
EMBEDDED_AS = {"plush": "cat", "rex": "wall"}
"""The embeddings take a plush toy for a cat, and do not show rex at all. Only the feature values tell them apart."""


def get_direction(word):
    vector = np.random.default_rng(zlib.crc32(word.encode())).standard_normal(DIMS)
    return vector / np.linalg.norm(vector)


def embed_texts(_step, texts):
    vectors = []
    for text in texts:
        words = [SYNONYMS.get(word, word) for word in re.findall(r"\w+", text.lower()) if word not in TEMPLATE_WORDS]
        vector = 0.93 * get_direction("<text>") + 0.36 * get_direction(" ".join(words))
        vectors.append(vector / np.linalg.norm(vector))
    return np.array(vectors, np.float32)


def make_image(objects, seed):
    """Each object fills three tiles. The other channels are noise, so that no two images are equal."""
    pixels = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    pixels[..., 0] = np.array([*map(OBJECTS.index, objects), 0, 0, 0][:3])[:, None]
    return Image.fromarray(pixels.repeat(TILE_PIXELS, axis=0).repeat(TILE_PIXELS, axis=1))


def write_photos(directory, counts):
    """`counts` maps objects, joined by "+", to a number of images. Return the objects by id."""
    Path(directory).mkdir(exist_ok=True)
    truth = {f"{name}-{index:02d}.png": name.split("+") for name, count in counts.items() for index in range(count)}
    for name, objects in truth.items():
        make_image(objects, zlib.crc32(name.encode())).save(Path(directory) / name)
    return truth


class FakeSiglipStep(FeatureStep):
    kind = "fake-siglip"
    encoded_count = 0

    @classmethod
    def plan(cls, images, settings):
        embedding_bytes = codes.row_bytes(DIMS, 4) + 9 * codes.row_bytes(DIMS, 2)
        parameters = {"dims": DIMS, "windows": [[0, 0, 1]] * 9, "image_bits": 4, "window_bits": 2}
        arrays = {"embedding_centres": np.tile(get_direction("<image>").astype(np.float32) * 0.2, (2, 1))}
        return FittedStep(cls.kind, DIMS, parameters | {"embedding_bytes": embedding_bytes}, arrays)

    def get_settings(self):
        return {"features": "siglip2"}

    def transform(self, images):
        FakeSiglipStep.encoded_count += len(images)
        return EmbeddedRows(*map(np.array, zip(*map(self._encode_image, images), strict=True)))

    def _encode_image(self, image):
        tiles = np.asarray(image)[::TILE_PIXELS, ::TILE_PIXELS].reshape(9, 3)
        rng, objects = np.random.default_rng(tiles.ravel()), [OBJECTS[index] for index in tiles[:, 0]]
        directions = np.array([get_direction(EMBEDDED_AS.get(name, name)) for name in objects])
        centre = self.fitted.arrays["embedding_centres"][0]
        windows = (centre + 0.33 * directions + rng.normal(0, 0.01, directions.shape)).astype(np.float32)
        records = (windows.mean(axis=0, keepdims=True), 4), (windows, 2)
        packed = [codes.encode(rows, centre, bits, codes.STEP_IN_DEVIATIONS[bits]).ravel() for rows, bits in records]
        values = sum(get_direction(name) for name in set(objects)) + rng.normal(0, 0.04, DIMS)
        return values.astype(np.float32), np.concatenate(packed)


def install(monkeypatch):
    """Make `--features siglip2` select the fake. Return the list that collects the embedded prompts."""
    find_class, prompts = registry._find_class, []
    names = ("siglip2", FakeSiglipStep.kind)
    monkeypatch.setattr(registry, "_find_class", lambda name: FakeSiglipStep if name in names else find_class(name))
    monkeypatch.setattr(FakeSiglipStep, "encoded_count", 0)
    monkeypatch.setattr(
        "pcs_dask.steps.features.networks.text.embed_texts",
        lambda step, texts: prompts.extend(texts) or embed_texts(step, texts),
    )
    return prompts
