"""Reviewing a run on S3, and one of format version 1."""

import shutil
from pathlib import Path

import pytest
import s3fs
from review_runs import open_page

from pcs_dask.storage.location import Location
from processes import BIN, background, free_port, is_listening, wait_until


@pytest.mark.servers
def test_the_images_and_the_run_may_be_on_s3(cli, photos, monkeypatch, request):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{(port := free_port())}")
    s3fs.S3FileSystem.clear_instance_cache()
    request.addfinalizer(s3fs.S3FileSystem.clear_instance_cache)
    with background([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], "moto.log"):
        wait_until(lambda: is_listening(port))
        s3fs.S3FileSystem().mkdir("data")
        s3fs.S3FileSystem().put(str(photos), "data/photos", recursive=True)
        cli("run", "s3://data/photos", "s3://data/out", "--features", "pixels", "--dims", "none")
        with open_page("s3://data/out") as page:
            first, second, *_ = page.get_tiles("dots", "tagged")
            assert page.get(f"thumbnails/{first['row']}").content.startswith(b"\xff\xd8")
            page.answer_tiles([first], "dots", "no")
            page.save_changes(page.answer_tiles([second], "dots", "no"), is_undo=True)
        assert Location("s3://data/out/answers.csv").read().decode().split() == [
            "id,concept,value",
            f"{first['id']},dots,0",
        ]


def test_a_run_of_format_version_1_can_be_reviewed(cli):
    shutil.copytree(Path(__file__).parents[1] / "formats/v1/out", "out")
    with open_page() as page:
        assert {tile["id"].partition("/")[0] for tile in page.get_tiles("dots", "tagged")} == {"dots"}
        assert len(page.get_tiles("dots")) == 12
