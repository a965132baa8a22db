"""Tar shards, Parquet parts and manifests give what a directory of the same photos gives."""

import io
import json
import pickle
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from pcs_dask import InputError, open_store, read_labels
from pcs_dask.digests import digest_each
from pcs_dask.engine.session import Session
from results import select_all_rows

PIXELS = "--features", "pixels", "--size", "8x8"
CLASSES = ["cat", "dog"]


def make_photos(count, start=0, side=8):
    """Return (name, bytes, class number) in the order of a directory listing."""
    photos = []
    for number in range(start, start + count):
        pixels = np.random.default_rng(number).integers(0, 100, (side, side), np.uint8) + np.uint8(number % 2 * 150)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        photos.append((f"{number:05}.png", file.getvalue(), number % 2))
    return photos


def write_files(directory, photos):
    for name, data, _ in photos:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_bytes(data)


def write_tar(path, photos, has_classes=True):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w") as tar:
        for name, data, label in photos:
            for key, content in [(name, data), *[(f"{name[:-4]}.cls", b"%d\n" % label)] * has_classes]:
                (info := tarfile.TarInfo(key)).size = len(content)
                tar.addfile(info, io.BytesIO(content))


def write_parquet(path, photos, group_rows=5, **columns):
    """Write the table as Hugging Face's `datasets` does."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": data, "path": name} for name, data, _ in photos]
    image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    features = {"image": {"_type": "Image"}, "label": {"names": CLASSES, "_type": "ClassLabel"}}
    table = pa.table({"image": pa.array(images, image_type), "label": [label for *_, label in photos], **columns})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=group_rows)


def write_manifest(path, photos, prefix="photos/"):
    columns = {"path": [prefix + name for name, *_ in photos], "label": [CLASSES[label] for *_, label in photos]}
    if str(path).endswith(".parquet"):
        pq.write_table(pa.table(columns), path, row_group_size=7)
    else:
        Path(path).write_text("path,label\n" + "".join(map("{},{}\n".format, *columns.values())))


def write_all_containers(root, photos, shard_rows):
    write_files(root / "photos", photos)
    for number, start in enumerate(range(0, len(photos), shard_rows)):
        part = photos[start : start + shard_rows]
        write_tar(root / f"tars/{number:05}.tar", part)
        write_tar(root / f"tgz/{number:05}.tar.gz", part)
        write_parquet(root / f"parquet/{number:05}.parquet", part)
    write_tar(root / "one.tar", photos)
    for name in ("list.csv", "list.parquet"):
        write_manifest(root / name, photos)
    return ["photos", "tars", "tars/*.tar", "tgz", "one.tar", "parquet", "list.csv", "list.parquet"]


def read_catalog(path, **options):
    with Session() as session:
        catalog = select_all_rows(path, session, **options).catalog
    return catalog.ids.to_pylist(), catalog.splits.to_pylist()


def read_positives(path, **options):
    labels = read_labels(path, **options)
    return {
        name: [labels.concepts[c] for c in np.flatnonzero(row > 0)]
        for name, row in zip(labels.ids, labels.values, strict=True)
    }


def test_every_container_gives_the_same_vectors_locally_and_on_s3(cli, s3):
    names = write_all_containers(Path("data"), make_photos(12, side=40), shard_rows=5)
    vectors = []
    for number, source in enumerate(f"{root}/{name}" for root in ("data", "s3://data") for name in names):
        cli("extract", source, f"{number}.zarr", "--features", "sift-grey", "--gaussians", 2)
        vectors.append(open_store(f"{number}.zarr").vectors.compute())
        assert_array_equal(vectors[-1], vectors[0])
    assert len(np.unique(vectors[0], axis=0)) == 12


@pytest.mark.parametrize(("write", "suffix"), [(write_tar, "tar"), (write_parquet, "parquet")])
def test_adding_a_shard_reads_only_that_shard(cli, s3, write, suffix):
    for number in range(2):
        write(f"data/lake/{number}.{suffix}", make_photos(10, 10 * number))
    assert cli("run", "s3://data/lake", "out", *PIXELS, "--dims", "none", "--C", 1)["stages"]["tag"]["rows"] == 20
    write(f"data/lake/2.{suffix}", make_photos(10, 20))
    s3.requests.clear()
    assert cli("run", "s3://data/lake", "out")["stages"]["extract"]["computed_rows"] == 10
    assert {path for _, path in s3.requests if path.endswith(suffix)} == {f"/data/lake/2.{suffix}"}
    write(f"data/lake/0.{suffix}", [*make_photos(9), ("00009.png", *make_photos(1, 91)[0][1:])])
    assert cli("run", "s3://data/lake", "out")["stages"]["extract"]["computed_rows"] == 1
    assert cli("verify", "out")["rows_recomputed"] > 0


@pytest.mark.parametrize("source", ["lake", "lake/0.tar"])
def test_a_tar_on_s3_takes_a_few_requests(cli, s3, source):
    write_tar("data/lake/0.tar", make_photos(200))
    assert cli("run", f"s3://data/{source}", "out", *PIXELS, "--dims", "none", "--C", 1)["stages"]["tag"]["rows"] == 200
    assert sum(path.endswith(".tar") for _, path in s3.requests) <= 8


def test_img2dataset_shards_are_images_without_labels(cli):
    for number in range(2):
        write_tar(f"data/{number:05}.tar", make_photos(3, 3 * number), has_classes=False)
        pq.write_table(pa.table({"url": ["unused"], "key": ["0"]}), f"data/{number:05}.parquet")
    assert read_catalog("data") == ([f"{row // 3:05}/{row:05}.png" for row in range(6)], [""] * 6)
    assert list(cli("run", "data", "out", *PIXELS, "--dims", 4)["stages"]) == ["extract", "reduce"]


def test_cls_files_label_shards_one_tar_and_an_unpacked_directory(cli):
    write_tar("lake/train-0.tar", make_photos(2))
    write_tar("lake/val-0.tar", [*make_photos(1), ("00001.png", b"", -1)])
    assert read_catalog("lake")[1] == ["train", "train", "val", "val"]
    assert read_positives("lake", missing_values="-1") == {
        "train-0/00000.png": ["0"],
        "train-0/00001.png": ["1"],
        "val-0/00000.png": ["0"],
    }
    shutil.unpack_archive("lake/train-0.tar", "unpacked")
    assert read_positives("lake/train-0.tar") == read_positives("unpacked") == {"00000.png": ["0"], "00001.png": ["1"]}


def test_directories_in_shards_give_classes_and_splits(cli):
    for number, split in enumerate(["train", "test"]):
        photos = [(f"set/{split}/{CLASSES[label]}/{name}", data, label) for name, data, label in make_photos(2)]
        write_tar(f"lake/{number}.tar", photos, has_classes=False)
    ids, splits = read_catalog("lake")
    assert splits == ["train", "train", "test", "test"]
    assert read_positives("lake") == dict(zip(ids, [["cat"], ["dog"]] * 2, strict=True))


def test_samples_with_several_images_need_a_key(cli):
    masks = [(name.replace(".png", ".mask.png"), data, label) for name, data, label in make_photos(3)]
    write_tar("lake/0.tar", make_photos(3) + masks, has_classes=False)
    assert "--key among: png, mask.png" in cli.refuses("extract", "lake", "f.zarr")
    assert read_catalog("lake", key="png")[0] == [f"0/{row:05}.png" for row in range(3)]


def test_hugging_face_parts_give_class_names_and_splits(cli):
    write_parquet("set/data/train-00000-of-00001.parquet", make_photos(8), caption=["text"] * 8)
    unnamed = [(None, data, -1) for _, data, _ in make_photos(2, 8)]
    write_parquet("set/data/test-00000-of-00001.parquet", [*unnamed, (None, None, -1)], caption=["text"] * 3)
    ids, splits = read_catalog("set/data")
    assert (ids[0], ids[-1], splits) == (
        "test-00000-of-00001/0",
        "train-00000-of-00001/00007.png",
        ["test"] * 3 + ["train"] * 8,
    )
    assert read_positives("set/data") == {name: [CLASSES[row % 2]] for row, name in enumerate(ids[3:])}
    result = cli("extract", "set/data", "f.zarr", *PIXELS)
    assert result["skipped_ids"] == {ids[2]: "its cell in 'image' holds no bytes"}
    cli("train", "f.zarr", "model", "--labels", "set/data", "--C", 1)
    assert cli("predict", "model", "set/data", "--top", 1, "--split", "test")["predictions"][1]["tags"] == ["dog"]


def test_other_shapes_of_parquet_images(cli):
    data = [data for _, data, _ in make_photos(3)]
    pq.write_table(pa.table({"jpg": data}), "bare.parquet")
    assert read_catalog("bare.parquet")[0] == ["0", "1", "2"]
    columns = {
        "id": list("abc"),
        "image": data,
        "img": data[::-1],
        "tags": [["x"], [], ["x", "y"]],
        "bbox": [[0.5]] * 3,
    }
    pq.write_table(pa.table(columns | {"split": ["Training", "test", None]}), "two.parquet")
    assert "--key among: image, img" in cli.refuses("extract", "two.parquet", "f.zarr")
    assert read_catalog("two.parquet", key="img") == (list("abc"), ["train", "test", ""])
    cli("extract", "two.parquet", "f.zarr", *PIXELS, "--key", "img")
    assert "--key image holds other data" in cli.refuses("extract", "two.parquet", "f.zarr", "--key", "image")
    pq.write_table(pa.table(columns).drop_columns("img"), "tags.parquet")
    assert read_positives("tags.parquet") == {"a": ["x"], "b": [], "c": ["x", "y"]}


def test_a_manifest_names_paths_and_urls_and_is_kept_up_to_date(cli, s3):
    photos = make_photos(12)
    write_files("data/photos", photos)
    prefixes = ["../photos/", f"{Path.cwd()}/data/photos/", "s3://data/photos/"]
    lines = [
        f"{prefixes[row % 3]}{name};{CLASSES[label]};{'test' if row > 7 else 'train'};9"
        for row, (name, _, label) in enumerate(photos)
    ]
    (manifest := Path("data/lists/all.csv")).parent.mkdir()
    manifest.write_text("\n".join(["\ufeffFile path;class;split;width", *lines[:-1]]))
    cli("run", manifest, "out", *PIXELS, "--dims", "none", "--C", 1)
    assert (open_store("out/features.zarr").splits[7:9], read_labels(manifest, id_column="File path").concepts) == (
        ["train", "test"],
        CLASSES,
    )
    manifest.write_text("\n".join(["File path;class;split;width", *lines]))
    Path("data/photos/00000.png").write_bytes(make_photos(1, 90)[0][1])
    s3.requests.clear()
    assert cli("run", manifest, "out")["stages"]["extract"]["computed_rows"] == 2
    assert s3.requests == [("GET", "/data/photos/00011.png")]


def test_a_version_column_says_when_a_remote_image_changed(cli, s3):
    write_files("data/photos", make_photos(2))
    Path("data/list.csv").write_text("url,etag\n./photos/00000.png,1\nphotos/00001.png,1\n")
    cli("extract", "s3://data/list.csv", "f.zarr", *PIXELS)
    Path("data/photos/00001.png").write_bytes(make_photos(1, 90)[0][1])
    Path("data/list.csv").write_text("url,etag\n./photos/00000.png,1\nphotos/00001.png,2\n")
    assert cli("extract", "s3://data/list.csv", "f.zarr")["changed_rows"] == 1
    Path("data/list.csv").write_text("url,etag\n./photos/00000.png,1\nphotos/00001.png,2\ngone.png,1\n")
    assert "names s3://data/gone.png, which is not a file" in cli.refuses("extract", "s3://data/list.csv", "f.zarr")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no single column of image paths"),
        ("00000.png,cat\n", "Add a header"),
        ("path\n", "holds no images"),
        ("path,label\n00000.png,cat\n,dog\n", "row 2 of list.csv has no value in 'path'"),
        ("path,label\n00000.png,cat,dog\n", "line 2 of list.csv has 3 cells"),
        ("path\n00000.png\ngone.png\n", "row 2 of list.csv names"),
        ("path\n00000.png\n00000.png\n", "more than once"),
        ("path,image_path\na,b\n", "--key among: 'path', 'image_path'"),
        ("path\nmemory://user:secret@bucket/a.png\n", "row 1 of list.csv: a URL contains a user name"),
        ("path\n" + "x" * 2**21, "above the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_an_invalid_manifest_is_refused(cli, text, message):
    write_files(".", make_photos(1))
    Path("list.csv").write_text(text)
    assert message in cli.refuses("extract", "list.csv", "f.zarr", *PIXELS)


def test_a_shard_that_is_replaced_during_a_command_is_noticed(tmp_path):
    write_tar(tmp_path / "0.tar", make_photos(3))
    with Session() as session:
        rows = select_all_rows(tmp_path, session).rows
    write_tar(tmp_path / "0.tar", make_photos(3, 5))
    with pytest.raises(InputError, match="changed while it was being read"):
        rows.hash_contents()


def test_a_lost_or_unwritable_cache_only_costs_time(cli, monkeypatch, tmp_path):
    write_tar("lake/0.tar", make_photos(3))
    monkeypatch.setenv("PCS_DASK_CACHE", str(tmp_path / "cache"))
    cli("extract", "lake", "f.zarr", *PIXELS)
    for path in tmp_path.glob("cache/indexes/*/*"):
        path.write_bytes(b"") if path.name != "header.json" else None
    assert len(read_catalog("lake")[0]) == 3
    monkeypatch.setenv("PCS_DASK_CACHE", str(tmp_path / "lake/0.tar/cache"))
    assert cli("extract", "lake", "f.zarr")["plan"]["rows"] == 0


@settings(max_examples=25)
@given(row_count=st.integers(1, 12), shard_rows=st.integers(1, 12), block_rows=st.integers(1, 9), data=st.data())
def test_any_selection_of_any_container_gives_its_bytes(tmp_path_factory, row_count, shard_rows, block_rows, data):
    root, photos = tmp_path_factory.mktemp("lake"), make_photos(row_count)
    name = data.draw(st.sampled_from(write_all_containers(root, photos, shard_rows)))
    selection = np.array(data.draw(st.lists(st.integers(0, row_count - 1), min_size=1)))
    with pytest.MonkeyPatch.context() as patch, Session() as session:
        for module in ("index", "tables"):
            patch.setattr(f"pcs_dask.sources.lakes.{module}.MAX_BLOCK_ROWS", block_rows)
        patch.setattr("pcs_dask.sources.images.tars.MAX_REQUEST_BYTES", 3000)
        selected = select_all_rows(root / name, session)
    partition = pickle.loads(pickle.dumps(selected.source.partitions[-1]))
    assert partition.read_catalog().ids[-1].as_py().endswith(photos[-1][0])
    rows = pickle.loads(pickle.dumps(selected[selection].rows))
    assert_array_equal(rows.hash_contents(), digest_each(photos[row][1] for row in selection))


@settings(max_examples=100)
@given(
    name=st.sampled_from(["lake/0.tar", "lake/0.tar.gz", "lake/0.parquet", "list.csv", "list.parquet"]),
    offset=st.integers(0, 10**6),
    value=st.none() | st.integers(0, 255),
)
def test_a_corrupt_container_gives_rows_or_a_clear_error(tmp_path_factory, name, offset, value):
    path, photos = (root := tmp_path_factory.mktemp("corrupt")) / name, make_photos(3)
    write_files(root / "photos", photos)
    (write_manifest if "list" in name else write_tar if ".tar" in name else write_parquet)(path, photos)
    data = path.read_bytes()
    offset %= len(data)
    path.write_bytes(data[:offset] + (b"" if value is None else bytes([value]) + data[offset + 1 :]))
    source = path if "list" in name else path.parent
    try:
        with Session() as session:
            selected = select_all_rows(source, session)
        assert sum(map(len, selected.rows.iterate_batches())) == len(selected) <= 3
        read_labels(source)
    except InputError as error:
        assert root.name in str(error)  # noqa: PT017


def test_parquet_past_the_limits_is_refused_in_little_memory(cli):
    pq.write_table(pa.table({"image": pa.nulls(2_000_000, pa.binary())}), "rows.parquet")
    paths = pa.DictionaryArray.from_arrays(np.zeros(60_000, np.int32), ["x" * 2**20])
    pq.write_table(pa.table({"path": paths}), "paths.parquet", store_schema=False)
    tracemalloc.start()
    assert "more than 250,000 entries" in cli.refuses("extract", "rows.parquet", "f.zarr")
    assert "the limit is 4,096" in cli.refuses("extract", "paths.parquet", "f.zarr")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**26
