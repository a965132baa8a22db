"""An archive of images gives what its directory gives, within the limits."""

import gzip
import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from PIL import Image

import samples
from pcs_dask import open_store, read_labels
from pcs_dask.engine.session import Session
from results import select_all_rows


def read_images(path):
    with Session() as session:
        source = select_all_rows(path, session)
    images = [image.tobytes() for batch in source.rows[::-1].iterate_batches() for image in batch.values]
    return source.catalog.ids.to_pylist(), source.catalog.splits.to_pylist(), images


def read_tags(path):
    labels = read_labels(path)
    return labels.ids, labels.concepts, labels.values.tolist()


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("wrapper", [".", "photos", "home/me/photos"])
def test_an_archive_gives_what_its_directory_gives(tmp_path, form, wrapper):
    directory = tmp_path / "tree" / wrapper
    for seed, name in enumerate(["train/猫/1.PNG", "train/dog/1.PNG", "train/dog/old/é.jpg", "test/dog/1.PNG"]):
        samples.add_image(directory, "dots", seed, name)
    os.link(directory / "train/dog/1.PNG", directory / "train/dog/linked.png")
    samples.add_image(tmp_path / "tree", "dots", 9, "__MACOSX/dog/._1.png")
    (tmp_path / "tree/README.txt").touch()
    archive = shutil.make_archive(tmp_path / "upload", form, tmp_path / "tree")
    assert len(read_images(directory)[2]) == 5
    assert (read_images(archive), read_tags(archive)) == (read_images(directory), read_tags(directory))
    fsspec.filesystem("memory").put_file(archive, url := f"memory://archives/{Path(archive).name}")
    assert read_images(url) == read_images(directory)


def test_an_archive_gives_the_same_model_and_is_kept_up_to_date(cli, photos):
    options = "--gaussians", 2, "--dims", 50, "--C", 1
    cli("run", photos, "directory", *options)
    for form in ("zip", "gztar"):
        cli("run", shutil.make_archive("photos", form, ".", "photos"), form, *options)
        assert cli("status", f"{form}/model")["lineage"] == cli("status", "directory/model")["lineage"]
    samples.add_image(photos, "dots", 70, "checks/0.png")
    samples.add_image(photos, "dots", 71, "dots/001.png")
    for form, pending in {"zip": 2, "gztar": 31}.items():
        archive = shutil.make_archive("photos", form, ".", "photos")
        assert cli("status", form)["pending"] == pending
        assert cli("run", archive, form)["stages"]["extract"]["computed_rows"] == 2
    assert cli("verify", "gztar")["rows_recomputed"] == 16


def test_a_voc_devkit_in_an_archive(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2007"
    for number in (5, 7):
        samples.add_image(root, "dots", number, f"JPEGImages/00000{number}.jpg")
    samples.add_image(root, "dots", 0, "SegmentationClass/000005.png")
    (root / "ImageSets/Main").mkdir(parents=True)
    for name, text in {"train": "000005", "test": "000007", "cat_train": "000005  1", "cat_test": "000007 -1"}.items():
        (root / f"ImageSets/Main/{name}.txt").write_text(text)
    archive = shutil.make_archive(tmp_path / "voc", "gztar", tmp_path, "VOCdevkit")
    assert read_images(archive)[:2] == (["000005", "000007"], ["train", "test"])
    assert read_tags(archive) == (["000007", "000005"], ["cat"], [[-1], [1]])


def test_a_compressed_tar_is_decoded_twice_however_it_is_read(photos, tmp_path, monkeypatch):
    archive, passes = shutil.make_archive(tmp_path / "all", "gztar", photos), []
    monkeypatch.setattr(gzip, "open", lambda stream: passes.append(1) or gzip.GzipFile(fileobj=stream))
    assert read_images(archive) == read_images(archive) == read_images(photos)
    assert len(passes) == 2


def test_zip_names_from_macos_and_windows(tmp_path):
    data = samples.add_image(tmp_path, "dots", 0).read_bytes()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("cafXX/1.png", data)
        archive.writestr("dog\\1.png", data)
    (tmp_path / "x.zip").write_bytes(buffer.getvalue().replace(b"cafXX", "café".encode()))
    assert read_images(tmp_path / "x.zip")[0] == ["café/1.png", "dog/1.png"]


def test_links_and_paths_out_of_an_archive_are_not_followed(tmp_path):
    outside = samples.add_image(tmp_path, "dots", 0)
    (tmp_path / "link.png").symlink_to(outside)
    with tarfile.open(tmp_path / "x.tar", "w") as archive:
        for path, name in [(outside, "a.png"), (outside, "b/../../b.png"), (tmp_path / "link.png", "link.png")]:
            archive.add(path, name)
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        (link := zipfile.ZipInfo("link.png")).external_attr = 0o120777 << 16
        for name in ("a.png", "../b.png", link):
            archive.writestr(name, outside.read_bytes())
    assert read_images(tmp_path / "x.tar")[0] == read_images(tmp_path / "x.zip")[0] == ["a.png"]


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "xztar"])
@pytest.mark.parametrize("kept", [0, 512, 20_000])
def test_an_archive_that_was_cut_short_is_refused(cli, photos, form, kept):
    os.truncate(archive := shutil.make_archive("photos", form, photos), kept)
    assert "may be damaged" in cli.refuses("extract", archive, "f.zarr")


@pytest.mark.parametrize("form", ["zip", "gztar"])
def test_an_archive_that_expands_too_far_is_refused(cli, monkeypatch, form):
    monkeypatch.setattr("pcs_dask.sources.zips.FREE_EXPANSION_BYTES", 2**20)
    Path("blank").mkdir()
    Path("blank/a.bmp").write_bytes(bytes(2**22))
    assert "the limit is 200 times" in cli.refuses("extract", shutil.make_archive("x", form, "blank"), "f.zarr")


def test_a_tar_of_countless_empty_entries_is_refused(cli, monkeypatch):
    monkeypatch.setattr("pcs_dask.sources.images.tars.FREE_ENTRIES", 500)
    Path("x.tgz").write_bytes(gzip.compress(tarfile.TarInfo("a.png").tobuf() * 1000))
    assert "more than 500 entries" in cli.refuses("extract", "x.tgz", "f.zarr")


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_each_zip_method_is_read_and_a_false_size_is_not_believed(tmp_path, method):
    image = samples.add_image(tmp_path, "dots", 0, "a.png")
    with zipfile.ZipFile(tmp_path / "x.zip", "w", method) as archive:
        archive.write(image, "a.png")
        archive.writestr("b.png", bytes(2**20))
        archive.getinfo("b.png").file_size = 100
    assert read_images(tmp_path / "x.zip") == (["a.png", "b.png"], ["", ""], read_images(image)[2])


def test_odd_images_neither_stop_a_run_nor_yield_nan(cli, photos, monkeypatch):
    for name, size in {"dot.png": (1, 1), "line.png": (900, 1), "blank.png": (64, 64), "large.bmp": (300, 300)}.items():
        Image.new("RGB", size, "white").save(photos / name)
    os.truncate(samples.add_image(photos, "dots", 0, "cut.jpg"), 900)
    for name in ("empty.jpg", "camera.DNG"):
        (photos / name).touch()
    monkeypatch.setattr("pcs_dask.sources.images.tars.MAX_MEMBER_BYTES", 100_000)
    samples.flip_bit(archive := shutil.make_archive("photos", "zip", photos))
    skipped = cli("extract", archive, "f.zarr", "--gaussians", 2)["skipped_ids"]
    assert "not read: camera.DNG" in cli.err
    assert "the limit is 100 kB" in skipped.pop("large.bmp")
    assert {"cut.jpg", "empty.jpg"} < set(skipped)
    assert list(skipped.values()).count("damaged in the archive") == 1
    assert {"dot.png", "line.png", "blank.png"} < set(open_store("f.zarr").ids)
    assert np.isfinite(open_store("f.zarr").vectors.compute()).all()


def test_a_glob_picks_images(photos):
    assert read_images(photos / "[cd]*/00[12].png")[0] == [
        "checks/001.png",
        "checks/002.png",
        "dots/001.png",
        "dots/002.png",
    ]
