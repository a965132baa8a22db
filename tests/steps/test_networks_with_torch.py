"""The runtimes against transformers, and the GPU's tensor code, which runs on the CPU where there is no GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import networks
import samples
from pcs_dask import FisherEncoder, devices, open_store
from pcs_dask.errors import RunError
from pcs_dask.steps.features.networks import loading
from pcs_dask.steps.features.networks.checkpoint import Checkpoint
from pcs_dask.steps.features.networks.embeddings import decode_embeddings
from pcs_dask.steps.features.networks.text import embed_texts
from pcs_dask.steps.features.networks.towers import PIXEL_STATISTICS
from pcs_dask.steps.pipeline import Pipeline, load_step
from pcs_dask.steps.projections.pcs import PcsStep, fit_projection

pytestmark = pytest.mark.real
IMAGES = [samples.image(pattern, seed) for pattern in samples.PATTERNS for seed in range(4)]


@pytest.fixture(autouse=True)
def torch(monkeypatch):
    module = pytest.importorskip("torch")
    monkeypatch.setattr(loading, "_runtimes", {})
    if not devices.count_gpus():
        monkeypatch.setattr(devices, "_find_cuda_problem", lambda: None)
        monkeypatch.setattr("pcs_dask.steps.features.networks.gpu.runtime.DEVICE", "cpu")
    return module


def compute_cosines(first, second):
    return np.vecdot(first, second) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


@pytest.mark.parametrize("variant", ["plain", "registers", "swiglu", "classifier", "bfloat16", "sharded", "siglip"])
def test_every_runtime_matches_transformers(torch, tmp_path, variant):
    import transformers

    torch.manual_seed(0)
    sizes = networks.SIZES | {"patch_size": 28, "image_size": 308, "initializer_range": 0.2, "layerscale_value": 0.5}
    if variant == "siglip":
        model = transformers.AutoModel.from_pretrained(networks.save_siglip(tmp_path)).vision_model
    elif variant == "registers":
        model = transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**sizes))
    else:
        model_class = transformers.Dinov2ForImageClassification if variant == "classifier" else transformers.Dinov2Model
        model = model_class(transformers.Dinov2Config(**sizes, use_swiglu_ffn=variant == "swiglu"))
    if variant != "siglip":
        model.to(torch.bfloat16 if variant == "bfloat16" else torch.float32)
        model.save_pretrained(tmp_path, max_shard_size="200KB" if variant == "sharded" else "1GB")
        model = model.base_model.float().eval()
    side, family = (56, "siglip2") if variant == "siglip" else (224, "dinov2")
    pixels = np.stack([image.resize((side, side)) for image in IMAGES[::5]])
    means, deviations = PIXEL_STATISTICS[family]
    expected = model(torch.tensor((pixels / 255 - means) / deviations).float().permute(0, 3, 1, 2)).last_hidden_state
    for device, bits in [("cpu", 16), ("cpu", 32), ("cuda", 16), ("cuda", 32)]:
        runtime = loading.load_runtime(Checkpoint.open(str(tmp_path)), device, bits)
        (tokens,) = runtime.create_batch_function(lambda batch, runtime=runtime: (runtime.encode_pixels(batch),))(
            pixels
        )
        assert_allclose(tokens, expected.detach(), atol=2e-2 if bits == 16 else 2e-4)


@pytest.mark.parametrize(("dims", "blocks", "bits"), [(40, 4, 2), (43, 5, 4), (21, 1, 1), (30, 7, 8)])
def test_codes_from_the_device_match_those_of_the_cpu(tmp_path, dims, blocks, bits):
    encoder = FisherEncoder("siglip2", 3, 0, network=str(networks.save_siglip(tmp_path)), device="cuda")
    encoder.fit([samples.image(pattern, seed) for pattern in samples.PATTERNS for seed in range(4, 12)])
    mean = encoder.transform(IMAGES).mean(axis=0)
    projection = fit_projection(mean, dims, blocks, seed=0)
    steps = (encoder.step_, projection, PcsStep(projection).fit_codes(mean, bits))
    assert load_step(steps[0], "cuda").absorb([load_step(step) for step in (*steps[1:], projection)]) == 2
    pipeline = Pipeline(steps, None, "cuda")
    expected = replace(pipeline, device="cpu")(IMAGES)
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(pipeline, [IMAGES[:1], IMAGES[1:6], IMAGES[6:8], IMAGES[8:]]))
    codes, embeddings = (np.vstack([getattr(batch, name) for batch in batches]) for name in ("values", "embeddings"))
    assert (codes[:, 4:] == expected.values[:, 4:]).mean() > (0.7 if bits == 8 else 0.95)
    assert compute_cosines(*map(load_step(steps[2]).decode, (codes, expected.values))).mean() > 0.995
    assert compute_cosines(*(decode_embeddings(steps[0], x) for x in (embeddings, expected.embeddings))).mean() > 0.999


def test_running_out_of_device_memory_halves_the_batch(torch, tmp_path):
    runtime = loading.load_runtime(Checkpoint.open(str(networks.save_siglip(tmp_path))), "cuda")
    max_images = 5

    def double_values(batch):
        if len(batch) > max_images:
            raise torch.OutOfMemoryError
        return (2 * batch,)

    batcher, values = runtime.create_batch_function(double_values), np.arange(19)
    assert batcher(values)[0].tolist() == list(range(0, 38, 2))
    assert batcher.max_batch_images == 4
    max_images = 0
    with pytest.raises(RunError, match="--device cpu"):
        runtime.create_batch_function(double_values)(values)


@pytest.mark.parametrize("features", ["dinov2", "siglip2"])
def test_pretrained_networks_match_transformers(torch, real_data, features):
    from transformers import AutoModel, AutoTokenizer

    paths = [min((real_data / "caltech-101" / name).iterdir()) for name in ("airplanes", "cup", "elephant", "lotus")]
    encoder = FisherEncoder(features, 4, random_state=0, device="cpu").fit(paths)
    parameters, images = encoder.step_.parameters, [Image.open(path).convert("RGB") for path in paths]
    assert len(parameters["revision"]) == 40
    model, (means, deviations) = AutoModel.from_pretrained(parameters["network"]), PIXEL_STATISTICS[features]
    pixels = (np.asarray(images[0].resize((224, 224), 3 if features == "dinov2" else 2)) / 255 - means) / deviations
    with torch.inference_mode():
        expected = getattr(model, "vision_model", model)(torch.tensor(pixels).float().permute(2, 0, 1)[None])
    assert compute_cosines(encoder.transform(paths)[0, -parameters["dims"] :], expected.pooler_output[0].numpy()) > 0.97
    if features == "siglip2":
        texts = ["a photo of an airplane.", "a photo of a cup.", "Ein Elefant", "a photo of a lotus flower."]
        vectors = embed_texts(encoder.step_, texts)
        tokeniser = AutoTokenizer.from_pretrained(parameters["network"])
        inputs = tokeniser(texts[2].lower(), padding="max_length", max_length=64, return_tensors="pt")
        with torch.inference_mode():
            assert compute_cosines(vectors[2], model.text_model(inputs.input_ids).pooler_output[0].numpy()) > 0.9999
        embeddings = decode_embeddings(encoder.step_, load_step(encoder.step_, "cpu").transform(images).embeddings)
        assert (embeddings[:, 0] @ vectors.T).argmax(axis=1).tolist() == [0, 1, 2, 3]


def test_a_store_continues_on_another_device(cli, photos):
    options = ("--features", "siglip2", "--network", networks.save_siglip("network"), "--device", "cpu")
    cli("extract", photos, "features.zarr", *options)
    cli("reduce", "features.zarr", "fitted.zarr", "--bytes", 64, "--projection", "pca")
    cli("reduce", photos, "codes.zarr", "--like", "fitted.zarr", "--device", "cpu")
    for seed in range(50, 55):
        samples.add_image(photos, "dots", seed)
    cli("reduce", photos, "codes.zarr", "--device", "cuda")
    cli("reduce", photos, "expected.zarr", "--like", "fitted.zarr", "--device", "cpu")
    stores = open_store("codes.zarr"), open_store("expected.zarr")
    vectors = (np.asarray(store.vectors)[np.argsort(store.ids)] for store in stores)
    assert compute_cosines(*vectors).min() > 0.995
