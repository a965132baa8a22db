import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr

import naive
import networks
import samples
from pcs_dask import FisherEncoder, devices, open_store
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels.features import int16_product, transformer
from pcs_dask.options.compute import Compute
from pcs_dask.steps.features.networks import loading
from pcs_dask.steps.features.networks.embeddings import decode_embeddings, find_embedding_step
from pcs_dask.steps.features.networks.forward import Runtime
from pcs_dask.steps.features.networks.text import embed_texts
from pcs_dask.steps.pipeline import load_step

IMAGES = [samples.image(pattern, seed) for pattern in samples.PATTERNS for seed in range(4)]
needs_int16 = pytest.mark.skipif(not int16_product.IS_SUPPORTED, reason="needs AVX2")


@pytest.fixture(autouse=True)
def empty_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("PCS_DASK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "_runtimes", {})


@pytest.fixture
def siglip(tmp_path):
    return networks.save_siglip(tmp_path / "siglip")


def fit_encoder(network, features="siglip2"):
    return FisherEncoder(features, 3, random_state=0, network=str(network), device="cpu").fit(IMAGES)


def compute_expected_vector(encoder, tokens, summary):
    parameters = encoder.step_.parameters
    mixture = encoder.weights_, encoder.means_, encoder.variances_
    gradients = naive.fisher(tokens, *mixture, parameters["temperature"], 1e-4).reshape(2, 3, -1)
    gradients = np.sign(gradients) * np.abs(gradients) ** parameters["power"]
    gradients *= (np.linalg.norm(gradients, axis=(0, 2), keepdims=True) + 1e-30) ** (parameters["gaussian_power"] - 1)
    return np.r_[gradients.ravel() / np.linalg.norm(gradients), parameters["summary_weight"] * summary]


@needs_int16
@pytest.mark.parametrize(("row_count", "depth", "column_count"), [(1, 1, 1), (7, 33, 65), (200, 3072, 20)])
def test_int16_product_matches_float64_without_overflow(row_count, depth, column_count):
    rng = np.random.default_rng(0)
    rows, weights = (rng.normal(0.3, 1, (count, depth)).astype(np.float32) for count in (row_count, column_count))
    rows[0] = weights[0] = 5  # Parallel rows give the largest possible sum.
    rows[1:2], rows[2:3, 0], bias = 0, -1e4, rng.normal(size=column_count)
    product = int16_product.multiply(rows, int16_product.pack_matrix(weights, bias))[:, :column_count]
    norms = np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(weights, axis=1))
    assert (np.abs(product - (rows.astype(float) @ weights.T + bias)) <= 2e-3 * norms + 1e-6).all()


def test_gelu_matches_the_normal_distribution():
    values = np.r_[np.linspace(-12, 12, 999), -1e6, 1e6].astype(np.float32)[None]
    expected = values * ndtr(values.astype(float))
    transformer.activate_rows(values, tuple(np.float32(transformer.SIGMOID_COEFFICIENTS["gelu"])))
    assert_allclose(values, expected, atol=6e-6, rtol=1e-6)


@pytest.mark.parametrize("is_int16", [pytest.param(True, marks=needs_int16), False])
def test_siglip_vectors_and_embeddings_match_the_reference(siglip, monkeypatch, is_int16):
    monkeypatch.setattr(int16_product, "IS_SUPPORTED", is_int16)
    encoder, reference = fit_encoder(siglip), networks.NaiveSiglip(siglip)
    image = samples.image("checks", 50)
    tokens, rows = reference.compute_tokens(image), load_step(encoder.step_, "cpu").transform([IMAGES[0], image])
    expected = compute_expected_vector(encoder, tokens, reference.pool_tokens(tokens))
    assert np.linalg.norm(rows.values[1] - expected) < 0.01
    grid = tokens.reshape(7, 7, -1)
    windows = [grid[top : top + 3, left : left + 3].reshape(9, -1) for top in (0, 2, 4) for left in (0, 2, 4)]
    assert rows.embeddings.shape == (2, encoder.step_.parameters["embedding_bytes"])
    embeddings = decode_embeddings(find_embedding_step([encoder.step_]), rows.embeddings)[1]
    cosines = embeddings @ np.transpose([reference.pool_tokens(part) for part in (tokens, *windows)])
    assert cosines[0, 0] > 0.998
    assert cosines.diagonal().min() > 0.95
    assert cosines.argmax(axis=1).tolist() == list(range(10))


def test_text_vectors_match_the_reference(siglip, tmp_path):
    step, reference = fit_encoder(siglip).step_, networks.NaiveSiglip(siglip)
    assert not list((tmp_path / "cache").glob("*/*-text-*"))
    texts = ["A photo of DOTS", "", "cat", "cat " * 20]
    expected = [["a", "photo", "of", "dots"], [], ["cat"], ["cat"] * 7]
    assert_allclose(embed_texts(step, texts), [reference.embed_words(words) for words in expected], atol=1e-3)
    assert embed_texts(step, []).shape == (0, networks.WIDTH)
    with pytest.raises(InputError, match="--features siglip2"):
        embed_texts(fit_encoder(networks.save_dinov2(tmp_path / "dinov2"), "dinov2").step_, texts)


def test_sampled_images_pass_through_the_network_once(siglip, monkeypatch):
    encoder = fit_encoder(siglip)
    with monkeypatch.context() as patch:
        patch.delattr(Runtime, "encode_pixels")
        vectors = encoder.transform(IMAGES)
    assert_array_equal(encoder.transform(IMAGES[::-1])[::-1], vectors)


def test_a_version_1_dinov2_step_gives_the_same_vectors(tmp_path):
    """The file holds a step that version 0.2.0 fitted with this network, and its vectors of IMAGES."""
    arrays = dict(np.load(Path(__file__).parents[1] / "formats/v1/dinov2.npz"))
    parameters, expected = json.loads(arrays.pop("parameters").item()), arrays.pop("vectors")
    parameters["descriptor"]["network"] = str(networks.save_dinov2(tmp_path / "network"))
    step = FittedStep("fisher", expected.shape[1], parameters, arrays)
    assert np.linalg.norm(load_step(step, "cpu").transform(IMAGES) - expected, axis=1).max() < 2e-3
    networks.save_dinov2(tmp_path / "network", seed=1)
    with pytest.raises(InputError, match="weights of"):
        load_step(step).transform(IMAGES)


def test_a_store_is_tied_to_the_files_of_its_network(cli, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    networks.save_dinov2("network")
    cli("extract", photos, "f.zarr", "--features", "dinov2", "--network", "network", "--device", "cpu")
    assert open_store("f.zarr").vectors.shape == (30, 33 * networks.WIDTH)
    networks.save_dinov2("network", seed=1)
    samples.add_image(photos, "dots", 70)
    assert "weights of" in cli.refuses("extract", photos, "f.zarr", "--device", "cpu")
    networks.save_dinov2("network")
    cli("extract", photos, "f.zarr", "--device", "cpu")
    assert len(open_store("f.zarr").vectors) == 31


@pytest.mark.parametrize("fault", ["corrupt", "incomplete", "unwritable"])
def test_a_bad_cache_does_not_change_the_vectors(siglip, tmp_path, monkeypatch, fault):
    encoder, images = fit_encoder(siglip), [samples.image("dots", 50)]
    expected, largest = encoder.transform(images), max(tmp_path.glob("cache/*/*/*.npy"), key=os.path.getsize)
    if fault == "unwritable":
        monkeypatch.setenv("PCS_DASK_CACHE", str(siglip / "config.json"))
    else:
        (samples.flip_bit if fault == "corrupt" else Path.unlink)(largest)
    loading._runtimes.clear()
    assert_array_equal(encoder.transform(images), expected)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("config.json", '{"model_type": "siglip2"}', "not NaFlex"),
        ("config.json", '{"model_type": "dinov2"}', "Pass --features dinov2"),
        ("config.json", "{", "not a JSON object"),
        ("model.safetensors", "a pointer of Git LFS", "download it again"),
        ("model.safetensors", None, "model.safetensors"),
    ],
)
def test_an_unusable_network_is_refused(cli, photos, siglip, file_name, content, message):
    (siglip / file_name).write_text(content) if content else (siglip / file_name).unlink()
    assert message in cli.refuses("extract", photos, "out", "--features", "siglip2", "--network", siglip)
    assert not Path("out").exists()


def test_the_hub_is_asked_only_for_a_network_that_is_not_cached(cli, photos, tmp_path, monkeypatch):
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(403)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        error = cli.refuses("extract", photos, "out", "--features", "siglip2")
        assert "google/siglip2-base-patch16-224" in error
        assert "--network DIRECTORY" in error

        repository, commit = tmp_path / "hub/models--google--siglip2-base-patch16-224", "a" * 40
        for name in ("snapshots", "refs"):
            (repository / name).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(commit)
        snapshot = networks.save_siglip(repository / "snapshots" / commit)
        paths.clear()
        assert fit_encoder("google/siglip2-base-patch16-224").step_.parameters["revision"] == commit
        assert not paths
        (snapshot / "tokenizer.json").unlink()
        cli("extract", photos, "out", "--features", "siglip2", "--dry-run")
        assert paths
        server.shutdown()


@pytest.mark.skipif(devices.count_gpus() > 0, reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused(cli, photos, siglip):
    error = cli.refuses("extract", photos, "out", "--features", "siglip2", "--network", siglip, "--device", "cuda")
    assert "--device cpu" in error
    assert not Path("out").exists()


def test_stores_keep_the_embeddings(cli, photos, siglip):
    options = ("--features", "siglip2", "--network", siglip, "--device", "cpu")
    cli("extract", photos, "features.zarr", *options)
    cli("reduce", "features.zarr", "codes.zarr", "--bytes", 32)
    embeddings = zarr.open_array("features.zarr/embeddings")[:]
    assert embeddings.shape == (30, 16 + 9 * 10)
    assert len(np.unique(embeddings, axis=0)) == 30
    assert_array_equal(zarr.open_array("codes.zarr/embeddings")[:], embeddings)
    cli("verify", "features.zarr")


@pytest.mark.servers
def test_each_gpu_gets_one_worker_with_its_share_of_the_threads(monkeypatch):
    monkeypatch.setattr(devices, "count_gpus", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with Session(Compute(workers=4)) as session:
        executor = session.executor(0, uses_gpu=True)
        assert sorted(executor.run_on_workers(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["3", "5"]
        assert list(executor.client.nthreads().values()) == [4, 4]
