"""The page's HTTP interface."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import fake_siglip
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from review_runs import CONCEPTS, ORIGIN, TOKEN, open_page, read_answers, read_rows, read_tags, run_on_vectors

import samples
from pcs_dask.progress import SilentReporter
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import lock
from pcs_dask.storage.outputs.tags import TagTable

COUNTS = {"cat": 15, "dog": 15, "plush": 15, "lamp": 15}


def list_ids(tiles):
    return [tile["id"] for tile in tiles]


@pytest.fixture
def named_run(cli, monkeypatch):
    fake_siglip.install(monkeypatch)
    truth = fake_siglip.write_photos("photos", COUNTS)
    Path("concepts.txt").write_text("cat\ndog")
    cli("run", "photos", "out", "--concepts", "concepts.txt", "--dims", "none")
    return {concept: {name: concept in objects for name, objects in truth.items()} for concept in ("cat", "dog")}


def test_requests_need_the_token_the_host_and_the_origin(cli):
    run_on_vectors(cli)
    with open_page() as page:
        change = {"row": page.get_tiles("cat")[0]["row"], "concept": "cat", "value": "yes"}
        assert "default-src 'self'" in page.get("").headers["content-security-policy"]
        for path in ("/", "/api/summary", f"/{TOKEN}x/api/summary", f"/{TOKEN[:-1]}/", "/é/"):
            assert page.get(ORIGIN + path).status_code == 403
        for headers in ({"Host": "example.test:8123"}, {"Origin": "http://127.0.0.1:9"}, {"Origin": "null"}):
            assert page.get("api/summary", headers=headers).status_code == 403
            assert page.post("api/answers", json={"changes": [change]}, headers=headers).status_code == 403
        for bad in ({"row": 5000}, {"row": -1}, {"concept": "cow"}, {"value": "maybe"}):
            assert page.post("api/answers", json={"changes": [change | bad]}).status_code == 400
        for parameters in ({"view": "all"}, {"view": "tagged", "page": -1}, {"view": "search", "query": "absent"}):
            assert page.get("api/grid", params={"concept": "cat"} | parameters).status_code == 400
        assert page.get("images/5000").status_code == 400
        assert page.get("%2e%2e/app.py").status_code == 404
        del page.headers["Origin"]
        assert page.post("api/answers", json={"changes": [change]}).status_code == 403
    assert not Path("out/answers.csv").exists()


def test_answers_and_skips_outlive_the_server_and_are_not_asked_again(cli):
    truth = run_on_vectors(cli)
    Path("out/answers.csv").write_text("id;concept;value;note\nrow-0599;Dog;yes;seen twice\n")
    with open_page() as page:
        tiles = page.get_tiles("cat")
        page.answer_tiles(tiles[:8], "cat", truth.cat)
        page.answer_tiles(tiles[8:], "cat", "skip")
        page.save_changes(page.answer_tiles(tiles[:1], "cat", "skip"), is_undo=True)
        assert not set(list_ids(page.get_tiles("cat"))) & set(list_ids(tiles))
    assert read_rows("out/answers.csv")[0] == {"id": "row-0599", "concept": "Dog", "value": "1", "note": "seen twice"}
    assert len(read_rows("out/answers.csv")) == 9
    with open_page() as page:
        assert not set(list_ids(page.get_tiles("cat"))) & set(list_ids(tiles))
        assert sorted(list_ids(page.get_tiles("cat", "answered"))) == sorted(list_ids(tiles))
        summary = page.get_json("summary")
        assert (summary["untrained_count"], summary["concepts"][0]["skip"]) == (9, 4)


def test_two_servers_lose_no_answer(cli):
    run_on_vectors(cli)

    def answer_one_by_one(concept):
        with open_page(writes_report=True) as page:  # Patching is not safe in threads.
            for tile in page.get_tiles(concept):
                page.answer_tiles([tile], concept, "yes")

    with ThreadPoolExecutor() as pool:
        list(pool.map(answer_one_by_one, CONCEPTS))
    assert len(read_answers()) == 36


def test_browsing_lists_every_tagged_row_in_order(cli, monkeypatch):
    monkeypatch.setattr("pcs_dask.review.web.service.PAGES_IN_SCAN", 2)
    run_on_vectors(cli)
    table = pd.read_parquet("out/tags")
    expected = table[["dog" in tags for tags in table.tags]].sort_values("dog").id.tolist()
    with open_page() as page:
        grids = [page.get_json("grid", concept="dog", view="tagged", page=n) for n in range(-(-len(expected) // 12))]
        assert [name for grid in grids for name in list_ids(grid["tiles"])] == expected
        assert [grid["has_more"] for grid in grids[-2:]] == [True, False]
        assert list_ids(page.get_tiles("dog", "tagged", lowest_first=False)) == expected[::-1][:12]
        assert page.get_json("summary")["concepts"][1]["tagged"] == len(expected) > 100


def test_questions_go_on_after_the_candidates_are_used_up(cli, monkeypatch):
    monkeypatch.setattr("pcs_dask.review.snapshot.MAX_CONCEPT_CANDIDATES", 1)
    truth = run_on_vectors(cli, row_count=240)
    with open_page() as page:
        while tiles := page.get_tiles("cat"):
            page.answer_tiles(tiles, "cat", truth.cat)
    assert {name for name, _ in read_answers()} >= set(truth.index[100:])


def test_only_random_questions_are_scored(cli):
    truth = run_on_vectors(cli, row_count=2000)
    tagged = read_tags()[100:].map(lambda tags: "dog" in tags)
    correct_count = (tagged & (truth.dog[100:] == 1)).sum()
    expected = {"precision": correct_count / tagged.sum(), "recall": correct_count / truth.dog[100:].sum()}
    with open_page(writes_report=True) as page:
        page.get_tiles("cat", "random")
        page.answer_tiles(page.get_tiles("cat", "tagged"), "cat", truth.cat, are_questions=False)
        assert page.get_json("summary")["quality"] == {"answer_count": 0, "precision": None, "recall": None}
        page.answer_tiles(page.get_tiles("dog"), "dog", truth.dog)
        assert page.get_json("summary")["quality"]["answer_count"] == 2
        for _ in range(8):
            page.answer_tiles(page.get_tiles("dog", "random"), "dog", truth.dog)
        quality = page.get_json("summary")["concepts"][1]["quality"]
        for name, value in expected.items():
            assert value - 0.3 < quality[name]["low"] < value < quality[name]["high"] < value + 0.3
        assert page.retrain_model()["state"] == "done"
        assert page.get_json("summary")["concepts"][1]["quality"] == quality  # Training on them does not raise it.
    assert "{value:.2f} ({low:.2f} to {high:.2f})".format(**quality["recall"]) in Path("out/report.html").read_text()


def test_names_are_corrected_and_undoing_every_answer_is_not_rejected(cli, named_run):
    before = read_tags()
    with open_page() as page:
        undo = page.answer_tiles(page.get_pages(2, "cat", "tagged"), "cat", named_run["cat"], are_questions=False)
        assert page.retrain_model()["state"] == "done"
        assert all(("cat" in tags) == named_run["cat"][name] for name, tags in read_tags().items())
        assert page.get_json("summary")["untrained_count"] == 0
        page.save_changes(undo, is_undo=True)
        assert page.retrain_model()["state"] == "done"
    assert read_tags().equals(before)
    assert cli("verify", "out")["ok"]


def test_changed_answers_are_accepted_and_a_lost_file_is_not(cli):
    truth = run_on_vectors(cli, labelled_count=40)
    with open_page() as page:
        tiles = [tile for tile in page.get_pages(4, "cat", "tagged") if not tile["label"]]
        page.answer_tiles(tiles, "cat", "yes")
        assert page.retrain_model()["state"] == "done"
        page.answer_tiles(tiles[10:], "cat", truth.cat)
        page.answer_tiles(tiles[:10], "cat", None)
        assert cli("run", "x.npy", "out")["changes"]["labels"]["lost"] == 10
        Path("out/answers.csv").unlink()
        status = page.retrain_model()
        assert (status["state"], "lost their labels" in status["message"]) == ("rejected", True)
        assert page.retrain_model(accept_model=True)["state"] == "done"


def test_answers_may_change_many_tags(cli):
    """The held-out rows are all of a known class, so they do not show that the other rows are tagged wrongly."""
    rng, classes = np.random.default_rng(0), np.arange(1200) % 2
    is_other = np.arange(1200) >= 500
    np.save(
        "x.npy", np.column_stack([classes, 1 - classes, 0.4 * is_other, np.ones(1200)]) + rng.normal(0, 0.03, (1200, 4))
    )
    samples.write_labels("labels.csv", np.column_stack([classes, 1 - classes, classes])[:400])
    cli("run", "x.npy", "out", "--labels", "labels.csv", "--dims", "none", "--C", 100)
    lines = [f"{row},c{column},0" for row in range(500, 560) for column in range(3)]
    Path("out/answers.csv").write_text("\n".join(["id,concept,value", *lines]))
    assert cli("run", "x.npy", "out")["changes"]["tags"]["changed_share"] > 0.45


def test_it_works_while_a_run_holds_the_lock_and_rewrites_the_tags(cli):
    truth = run_on_vectors(cli)
    with lock(Location.from_path("out"), "run", SilentReporter()), open_page() as page:
        page.answer_tiles(page.get_tiles("cat"), "cat", truth.cat)
        assert "another run is writing" in page.retrain_model()["message"]
        table = TagTable.find(Location.from_path("out/tags"))
        table.journal.write_manifest(replace(table.read_manifest(), finished=False))
        replace(table, header=replace(table.header, model=replace(table.header.model, lineage="ff"))).write_header()
        page.answer_tiles(page.get_tiles("dog"), "dog", truth.dog)
        with open_page() as late_page:
            response = late_page.get("api/summary")
        assert (response.status_code, "middle of an update" in response.text) == (503, True)
    assert len(read_answers()) == 24


def test_search_results_and_similar_photos_can_be_labelled(cli, named_run):
    with open_page() as page:
        tiles = page.get_pages(2, "cat", "search", query="lamp")
        assert {name[:4] for name in list_ids(tiles[:15])} == {"lamp"}
        similar = page.get_pages(2, "cat", "similar", row=tiles[3]["row"])
        assert similar[0] == tiles[3]
        assert sorted(list_ids(similar[:15])) == sorted(list_ids(tiles[:15]))
        page.answer_tiles(similar[:2], "cat", "no", are_questions=False)
    assert read_answers() == {(name, "cat"): 0 for name in list_ids(similar[:2])}


def test_an_answer_follows_its_renamed_photo(cli, named_run):
    Path("out/answers.csv").write_text("id,concept,value\nlamp-00.png,cat,1\n")
    Path("photos/lamp-00.png").rename("photos/moved.png")
    cli("run", "photos", "out")
    with open_page() as page:
        (tile,) = page.get_tiles("cat", "answered")
        assert (tile["id"], tile["value"]) == ("moved.png", "yes")
        page.answer_tiles([tile], "cat", "no")
        assert page.get(f"thumbnails/{tile['row']}").status_code == 200
        Path("photos/moved.png").unlink()
        assert page.get(f"thumbnails/{tile['row']}").status_code == 404
    assert read_answers() == {("moved.png", "cat"): 0}


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_images_come_from_archives_and_an_exclusive_class_is_replaced(cli, photos, archive_format):
    archive = shutil.make_archive("photos", archive_format, photos)
    cli("run", archive, "out", "--features", "pixels", "--dims", "none", "--exclusive")
    with open_page() as page:
        tiles = page.get_tiles("dots", "tagged")
        served = np.asarray(Image.open(io.BytesIO(page.get(f"images/{tiles[0]['row']}").content)).convert("L"), float)
        errors = [np.abs(served - np.asarray(Image.open(photos / tile["id"]).convert("L"))).mean() for tile in tiles]
        assert errors[0] < 6 < min(errors[1:])
        assert len(page.answer_tiles(tiles[:1], "checks", "yes")) == 2
        assert page.retrain_model()["state"] == "done"
    assert read_tags()[tiles[0]["id"]] == ["checks"]
