import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import samples
from pcs_dask import open_store
from pcs_dask.engine import shuffle
from pcs_dask.queries import grouping


def list_groups(result):
    groups = {}
    for row in result["duplicates"]:
        groups.setdefault(row["group"], []).append(row["id"])
    assert list(groups) == list(range(1, result["groups"] + 1))
    return list(groups.values())


def save_copy(source, target):
    with Image.open(source) as image:
        image.convert("RGB").resize((int(0.6 * image.width), int(0.6 * image.height))).save(target, quality=70)


def test_resized_and_exact_copies_are_grouped_and_blank_images_are_not(cli):
    rng = np.random.default_rng(0)
    for name in [*(f"train/{number}" for number in range(8)), "test/8"]:
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).resize((160, 120)).save(f"photos/{name}.png")
    save_copy("photos/train/1.png", "photos/test/small.jpg")
    shutil.copy("photos/train/2.png", "photos/train/same.png")
    for colour in ("white", "black"):
        Image.new("RGB", (64, 64), colour).save(f"photos/train/{colour}.png")
    cli("extract", "photos", "x.zarr", "--features", "pixels")
    shutil.copy("photos/train/3.png", "photos/train/not-in-the-store.png")
    before, result = samples.snapshot("."), cli("duplicates", "x.zarr")
    assert list_groups(result) == [["test/small.jpg", "train/1.png"], ["train/2.png", "train/same.png"]]
    assert (result["by"], result["cross_split_groups"]) == ("images", [1])
    assert "1 groups span more than one split" in cli.err
    assert cli.text("duplicates", "x.zarr").startswith("group,id\n1,test/small.jpg\n")
    assert samples.snapshot(".") == before

    shutil.rmtree("photos")
    assert ["train/2.png", "train/same.png"] in list_groups(cli("duplicates", "x.zarr"))
    assert "comparing vectors" in cli.err
    assert "does not exist" in cli.refuses("duplicates", "x.zarr", "--by", "images")


@pytest.mark.parametrize("cluster_spread", [0, 4], ids=["one cluster", "tight clusters"])
def test_vectors_are_grouped_through_buckets_on_disk(cli, monkeypatch, cluster_spread):
    monkeypatch.setattr(shuffle, "BUCKET_ROWS", 600)
    monkeypatch.setattr(shuffle, "INLINE_BYTES", 0)
    monkeypatch.setattr(grouping, "SPILL_ROWS", 500)
    rng = np.random.default_rng(0)
    rows = samples.vectors(2000, 128) + cluster_spread * rng.standard_normal((5, 128))[np.arange(2000) % 5]
    rows[1900:] = rows[:100] + 0.05 * rng.standard_normal((100, 128))
    np.save("x.npy", rows)
    cli("reduce", "x.npy", "x.zarr", "--dims", 128, "--bits", 8)
    assert list_groups(cli("duplicates", "x.zarr")) == [[str(row), str(1900 + row)] for row in range(100)]
    frame = open_store("x.zarr").duplicates(min_similarity=0.99999)
    assert list(frame.columns) == ["group", "id"]
    assert len(frame) < 200
    assert "no images" in cli.refuses("duplicates", "x.zarr", "--by", "images")
    assert "at most 1" in cli.refuses("duplicates", "x.zarr", "--min-similarity", 96)


@pytest.mark.real
def test_copies_of_voc_photos_are_found_without_false_groups(cli, real_data):
    Path("photos").mkdir()
    originals = sorted((real_data / "VOC2007/JPEGImages").iterdir())[:400]
    for path in originals:
        shutil.copy(path, "photos")
    for path in originals[:100]:
        save_copy(path, f"photos/copy-{path.name}")
    cli("extract", "photos", "x.zarr", "--features", "pixels")
    assert list_groups(cli("duplicates", "x.zarr")) == [[path.name, f"copy-{path.name}"] for path in originals[:100]]


def test_no_copies_give_an_empty_table(cli):
    np.save("x.npy", samples.vectors(3, 3000))
    cli("reduce", "x.npy", "x.zarr", "--dims", 2500)
    assert cli.text("duplicates", "x.zarr") == "group,id\n"
