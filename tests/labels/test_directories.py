"""Directories give classes and splits only where their names mean them."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import samples
from pcs_dask import open_store, read_labels
from pcs_dask.labels.files import read_label_files
from pcs_dask.options.labels import LabelOptions
from pcs_dask.progress import Reporter
from pcs_dask.sources.directory_names import HIDDEN_PATTERN, find_part_splits, find_split_directories
from results import list_images


def write_files(root, contents):
    for key, text in contents.items():
        (path := Path(root, key)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def read_carried(root, directories=()):
    write_files(root, {f"{directory}/1.jpg": "" for directory in directories})
    files = read_label_files(LabelOptions(), list_images(root), Reporter())
    return files[0] if files else None


@pytest.mark.parametrize(
    ("directories", "concepts"),
    [
        ("Training/cat|Training/dog|Testing/cat", "cat|dog"),
        ("data/train/cat|data/train/dog|data/val/cat", "cat|dog"),
        ("seg_train/seg_train/cat|seg_train/seg_train/dog|seg_test/seg_test/cat|seg_pred/seg_pred", "cat|dog"),
        ("train/train|train/bus|test/train", "bus|train"),
        ("cat/train|cat/test|dog/train", "cat|dog"),
        ("train/cat/images|train/dog/images|val/images|test/images", "cat|dog"),
        ("cat|dog|unsorted|_To Sort|2026-01-05", "cat|dog"),
        ("cat|dog|#recycle/cat|@Recycle/dog|#snapshot/GMT-2026.01.01/cat|$Recycle.Bin/x", "cat|dog"),
        ("0|1|2", "0|1|2"),
        ("001.ak47|101.horse|camera|train", "001.ak47|101.horse|camera|train"),
        ("s1|s2|yaleB01", "s1|s2|yaleB01"),
    ],
)
def test_class_directories(tmp_path, directories, concepts):
    assert read_carried(tmp_path, directories.split("|")).concepts == concepts.split("|")


@pytest.mark.parametrize(
    "directories",
    [
        "00000|00001",
        "2025/12|2026/01",
        "2026-01-05 Paris|2026_02_01|20260301|Screenshots",
        "Jan 2026|Feb 2026",
        "100CANON|101APPLE",
        "cam1|camera_02",
        "shard-000|part_1",
        "0a|1f|22",
    ],
)
def test_dates_cameras_and_shards_are_classes_only_on_request(tmp_path, directories):
    write_files(tmp_path, {f"{directories.partition('|')[0]}/1.txt": "a caption"})
    assert read_carried(tmp_path, directories.split("|")) is None
    assert len(read_labels(tmp_path).concepts) == len(directories.split("|"))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("Training/cat Testing/cat other", {"Training/": "train", "Testing/": "test"}),
        ("images/train2017 images/val2017", {"images/train2017/": "train", "images/val2017/": "val"}),
        ("train bus", {}),
        ("2026/trip projects/train projects/test", {}),
    ],
)
def test_split_directories(directories, expected):
    assert find_split_directories(["", *directories.split()]) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("part-0.npy test-1.npy", ["train", "test"]),
        ("data/train-00000-of-00001.parquet data/validation-0.parquet", ["train", "validation"]),
        ("split=train/0.parquet split=val/0.parquet", ["train", "val"]),
        ("test_run/0.npy test_run/latest.npy", ["", ""]),
        ("train-0.npy train-1.npy", ["", ""]),
    ],
)
def test_part_splits(keys, expected):
    assert find_part_splits(keys.split()) == expected


def test_the_hidden_pattern_means_the_same_in_arrow():
    keys = [".a/1.jpg", "a/._1.jpg", "a/@eaDir/1.jpg", "#Recycle/1.jpg", "trash/1.jpg", "a.b/1.jpg"]
    expected = [True] * 4 + [False] * 2
    assert pc.match_substring_regex(pa.array(keys), HIDDEN_PATTERN).to_pylist() == expected
    assert [bool(re.search(HIDDEN_PATTERN, key)) for key in keys] == expected


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_yolo_layouts(tmp_path, layout):
    lines = {
        ("train", "a"): "0 0.5 0.5 0.4 0.4\n1 0.1 0.1 0.2 0.1 0.2 0.2\n",
        ("train", "b"): "",
        ("val", "c"): "1 .5 .5 1 1",
    }
    for (split, name), text in lines.items():
        image, annotation = (f"{layout.format(kind=kind, split=split)}/{name}" for kind in ("images", "labels"))
        write_files(tmp_path, {f"{image}.jpg": "", f"{annotation}.txt": text})
    labels = read_carried(tmp_path)
    rows = dict(zip(labels.ids, labels.values.tolist(), strict=True))
    assert (labels.concepts, rows) == (["0", "1"], {"a": [1, 1], "b": [-1, -1], "c": [-1, 1]})
    assert labels.splits == {"a": "train", "b": "train", "c": "val"}
    write_files(tmp_path, {"data.yaml": "names:\n  0: cat\n  1: no\n"})
    assert read_labels(tmp_path / "data.yaml").concepts == ["cat", "no"]


def test_voc_lists_for_each_class_give_the_splits(cli):
    for seed in range(3):
        samples.add_image("export/JPEGImages", "dots", seed, f"p{seed}.jpg")
    write_files("export/ImageSets/Main", {"cat_train.txt": "p0.jpg 1\np1.jpg -1\n", "cat_val.txt": "p2.jpg 1\n"})
    cli("extract", "export", "features.zarr", "--features", "pixels")
    assert open_store("features.zarr").splits == ["train", "train", "val"]
    assert read_labels("export").values.tolist() == [[1], [-1], [1]]
