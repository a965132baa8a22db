import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import LocalCluster
from numpy.testing import assert_allclose

import networks
import samples
from pcs_dask import InputError, load_model, open_store
from pcs_dask.engine.update import operation
from pcs_dask.steps.features.networks.embeddings import decode_embeddings
from pcs_dask.steps.features.networks.text import embed_texts
from pcs_dask.storage.location import Location
from pcs_dask.storage.outputs.store import Store


def find(cli, *arguments):
    return pd.read_csv(io.StringIO(cli.text("find", *arguments)), dtype={"id": str})


def assert_matches_numpy(matches, ids, vectors, query_id):
    units = vectors.astype(float) / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    cosines = units @ units[ids.index(query_id)]
    expected = np.argsort(-cosines.round(12), kind="stable")[: len(matches)]
    assert matches.id.tolist() == [ids[row] for row in expected]
    assert_allclose(matches.score, cosines[expected], atol=1e-6)


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(operation, "PARTITION_ROWS", 128)


@pytest.mark.parametrize(
    "size", ["--dims 90", "--dims 120 --bits 2", "--dims 9 --bits 1", "--projection pca --bytes 40"]
)
def test_find_by_id_matches_a_search_of_the_decoded_rows(cli, small_partitions, size):
    rows = samples.vectors(700, 128)
    rows[[300, 650]] = rows[7]
    np.save("x.npy", rows)
    cli("reduce", "x.npy", "x.zarr", *size.split())
    store = open_store("x.zarr")
    for top in (2, 25, 5000):
        matches = find(cli, "x.zarr", "--id", 300, "--top", top)
        assert len(matches) == min(top, 700)
        assert_matches_numpy(matches, store.ids, store.vectors.compute(), "300")


def test_a_run_without_a_store_is_searched_in_place(cli):
    rows, labels = samples.concepts()
    np.save("x.npy", rows)
    cli("run", "x.npy", "out", "--labels", samples.write_labels("labels.csv", labels), "--dims", "none", "--C", 1)
    assert_matches_numpy(find(cli, "out", "--id", 5), list(map(str, range(120))), rows, "5")
    assert "no encoder" in cli.refuses("find", "out", "--image", "x.jpg")
    expected = pd.read_parquet("out/tags").nlargest(7, "c1")
    matches = find(cli, "out", "--concept", "C1", "--top", 7)
    assert matches.id.tolist() == expected.id.tolist()
    assert_allclose(matches.score, expected.c1, atol=1e-6)
    assert "no concept 'c'" in cli.refuses("find", "out", "--concept", "c")


def test_images_are_found_by_image_and_removed_ones_never(cli, photos):
    cli("run", photos, "out", "--gaussians", 2, "--bytes", 200)
    (photos / "dots/003.png").rename("query.png")
    before = find(cli, "out", "--image", "query.png", "--top", 5)
    assert (before.id[0], before.score[0]) == ("dots/003.png", pytest.approx(1, abs=1e-3))
    assert before.id.str.startswith("dots/").all()
    vector = load_model("out").transform("query.png")
    assert open_store("out").find(vector=vector, top=5).id.tolist() == before.id.tolist()

    cli("run", photos, "out")
    for query in (("--image", "query.png"), ("--id", "dots/004.png"), ("--concept", "dots")):
        ids = find(cli, "out", *query, "--top", 99).id.tolist()
        assert len(ids) == 29
        assert "dots/003.png" not in ids
    assert "was removed" in cli.refuses("find", "out", "--id", "dots/003.png")
    assert "--features siglip2" in cli.refuses("find", "out", "--text", "a dog")
    predictions = load_model("out").predict(photos, with_ids=True)
    assert predictions.tags.tolist() == [[name.split("/")[0]] for name in predictions.id]


def test_find_by_text_matches_a_search_of_the_decoded_embeddings(cli, photos):
    network = networks.save_siglip(Path("siglip"))
    cli("run", photos, "out", "--features", "siglip2", "--network", network, "--gaussians", 2, "--bytes", 40)
    step = Store.find(Location.from_path("out/reduced.zarr")).read_pipeline().steps[0]
    group = zarr.open_group("out/reduced.zarr", mode="r")
    vectors = np.vstack([decode_embeddings(step, group["embeddings"][:])[:, 0], embed_texts(step, ["a dog"])])
    cosines = vectors[:-1] @ vectors[-1]
    matches = find(cli, "out", "--text", "a dog", "--top", 4)
    assert matches.id.tolist() == group["id"][:][np.argsort(-cosines)[:4]].tolist()
    assert_allclose(matches.score, np.sort(cosines)[::-1][:4], atol=1e-5)
    assert "empty" in cli.refuses("find", "out", "--text", " ")


def test_invalid_queries_outputs_and_chunks_are_refused(cli):
    np.save("x.npy", samples.vectors(9, 80))
    Path("ids.txt").write_text("\n".join(f"=row{number}" for number in range(9)))
    cli("reduce", "x.npy", "x.zarr", "--ids", "ids.txt", "--dims", 64, "--bits", 4)
    query = ("find", "x.zarr", "--id", "=row1")
    assert "exactly one of" in cli.refuses("find", "x.zarr")
    assert "not id and concept" in cli.refuses(*query, "--concept", "dog")
    assert "at least 1" in cli.refuses(*query, "--top", 0)
    assert "Its first id is '=row0'" in cli.refuses("find", "x.zarr", "--id", "row")
    assert "has no tags" in cli.refuses("find", "x.zarr", "--concept", "dog")
    assert "neither" in cli.refuses("find", "x.npy", "--id", "0")
    with pytest.raises(InputError, match="64 values"):
        open_store("x.zarr").find(vector=np.ones(80))

    assert cli(*query, "--top", 1)["matches"] == [{"id": "=row1", "score": 1}]
    cli(*query, "--out", "matches.csv")
    assert Path("matches.csv").read_text().startswith("id,score\n'=row1,1.0\n")
    assert "--overwrite" in cli.refuses(*query, "--out", "matches.csv")
    assert cli(*query, "--out", "matches.csv", "--overwrite", "--top", 3)["rows"] == 3
    samples.flip_bit("x.zarr/codes/c/0/0", 0.99)
    assert "verify --repair" in cli.refuses(*query)


@pytest.mark.servers
def test_a_cluster_gives_the_same_results_as_threads(cli, small_partitions):
    rows, labels = samples.concepts(400, 128)
    np.save("x.npy", np.vstack([rows, rows[:9] + 0.001]))
    options = ("--labels", samples.write_labels("labels.csv", labels), "--projection", "pca", "--bytes", 40, "--C", 1)
    cli("run", "x.npy", "out", *options)
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        remote = ("--scheduler", cluster.scheduler_address)
        for command in (("find", "out", "--id", 3), ("find", "out", "--concept", "c0"), ("duplicates", "out")):
            assert (result := cli(*command, *remote)) == cli(*command)
            assert result["rows"] >= 18
