"""Outages, unusual keys and listings, credentials in URLs, locks and scratch copies."""

import errno
import fcntl
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_array_equal

import samples
from mock_storage import serve_objects
from pcs_dask import open_store
from pcs_dask.errors import RunError, StorageError
from pcs_dask.progress import Reporter
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import lock
from processes import free_port

PIXELS = ("--features", "pixels", "--size", "8x8")


@pytest.fixture
def http(tmp_path):
    with serve_objects(tmp_path, is_s3=False) as server:
        yield server


def test_an_expired_token_is_never_reported_as_corruption(cli, s3):
    rows = samples.vectors()
    samples.write_zarr("data/x.zarr", rows)
    np.save("data/x.npy", rows)
    np.savez_compressed("data/x.npz", rows)
    pq.write_table(pa.table({"vector": list(rows)}), "data/x.parquet")
    with h5py.File("data/x.h5", "w") as file:
        file["x"] = rows

    def get_fault(method, path):
        is_data = "/c/" in path or path.endswith((".npy", ".npz", ".parquet", ".h5"))
        return (400, "ExpiredToken") if method == "GET" and is_data else None

    s3.get_fault = get_fault
    for name in ("x.zarr", "x.npy", "x.npz", "x.parquet", "x.h5"):
        message = cli.refuses("sparsity", f"s3://data/{name}", status=1)
        assert f"s3://data/{name}" in message
        assert "ExpiredToken" in message
        assert "damaged" not in message


@pytest.mark.parametrize(("status", "transient"), [(403, False), (503, True)])
def test_an_http_error_is_not_an_absent_file(cli, http, s3, status, transient):
    np.save("data/x.npy", samples.vectors())
    http.get_fault = s3.get_fault = lambda method, path: (status, "Injected")
    for url in (f"{http.url}/data/x.npy", "s3://data/x.npy"):
        message = cli.refuses("sparsity", url, status=1)
        assert url in message
        assert f"HTTP {status}" in message
        with pytest.raises(StorageError) as raised:
            Location(url).read_if_present()
        assert pickle.loads(pickle.dumps(raised.value)).transient is transient


def test_an_unreachable_endpoint_is_a_transient_outage(cli, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{free_port()}")
    for url in (f"{endpoint}/x.npy", "s3://data/x.npy"):
        message = cli.refuses("sparsity", url, status=1)
        assert url in message
        assert "connect" in message
        with pytest.raises(StorageError) as raised:
            Location(url).get_entry()
        assert raised.value.transient


def test_an_s3_object_is_read_with_one_request(cli, s3):
    samples.write_zarr("data/x.zarr", samples.vectors())
    cli("sparsity", "s3://data/x.zarr")
    assert {method for method, path in s3.requests if "/c/" in path} == {"GET"}


def test_a_remote_sharded_array_in_a_group_equals_the_local_one(cli, s3):
    rows = samples.vectors()
    zarr.open_group("data/g.zarr").create_array("x", data=rows, chunks=(4, 120), shards=(32, 120))
    cli("reduce", "s3://data/g.zarr", "y.zarr", "--dims", "none")
    assert_array_equal(open_store("y.zarr").vectors, rows)


def test_a_double_colon_in_a_key_is_literal(cli, photos):
    samples.add_image(photos, "dots", 70, "dots/000.png::copy.png")
    fsspec.filesystem("memory").put(str(photos), "/colons", recursive=True)
    cli("extract", photos, "expected", *PIXELS)
    cli("extract", "memory://colons", "actual", *PIXELS)
    assert_array_equal(open_store("actual").vectors, open_store("expected").vectors)


class AzureLikeFileSystem(MemoryFileSystem):
    """Lists like adlfs where each directory has a marker blob, and gives versions like Hugging Face's hub."""

    protocol = "azurelike"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("azurelike://"))

    def ls(self, path, detail=True, **_):
        return [{"name": path, "size": 0, "type": "file"}] if detail else [path]

    def find(self, path, **_):
        files = {name: self.info(name) for name in self.store if name.startswith(f"{path}/")}
        return files | {os.path.dirname(name): {"size": 0, "type": "file"} for name in files}  # noqa: PTH120

    def info(self, path, **_):
        info = super().info(path)
        return {"name": path, "size": info["size"], "type": info["type"], "blob_id": f"blob-{path}"}


def test_directory_markers_hide_no_file_and_a_blob_id_is_a_version(cli, photos):
    fsspec.register_implementation("azurelike", AzureLikeFileSystem, clobber=True)
    fsspec.filesystem("memory").put(str(photos), "/marked", recursive=True)
    keys = set(Location.from_path(photos).files())
    assert cli("extract", "azurelike://marked", "out", *PIXELS)["rows"] == len(keys)
    files = Location("azurelike://marked").files()
    assert set(files) == keys
    assert Location("azurelike://marked").files() == files


@pytest.mark.parametrize("path", ["parts/0.npy", "parts"])
def test_an_http_source_is_reread_only_when_last_modified_changes(cli, http, path):
    Path("parts").mkdir()
    np.save("parts/0.npy", rows := samples.vectors())
    command = ("reduce", f"{http.url}/{path}", "y.zarr", "--dims", "none")
    cli(*command)
    assert_array_equal(open_store("y.zarr").vectors, rows)
    http.requests.clear()
    cli(*command)
    assert http.requests.count(("GET", "/parts/0.npy")) == 1  # Its header.
    rows[-1] += 1
    np.save("parts/0.npy", rows)
    http.last_modified = "Tue, 05 Jan 2027 10:00:00 GMT"
    cli(*command)
    assert_array_equal(open_store("y.zarr").vectors, rows)


def test_a_server_without_range_requests_never_gives_wrong_bytes(cli, http):
    np.save("x.npy", samples.vectors())
    http.supports_ranges = False
    assert Location(f"{http.url}/x.npy").read_range(200, 8).tobytes() == Path("x.npy").read_bytes()[200:208]
    assert "range requests" in cli.refuses("sparsity", f"{http.url}/x.npy", status=1)


def test_a_subdirectory_that_cannot_be_listed_is_not_a_removal(cli, http, photos):
    http.get_fault = lambda method, path: (404, "") if path.rstrip("/").endswith("/dots") else None
    assert "dots" in cli.refuses("extract", f"{http.url}/photos", "out", *PIXELS, status=1)


@pytest.mark.parametrize(
    "url",
    [
        "http://SECRET@127.0.0.1:1/x.npy",
        "s3://KEY:SECRET/def@bucket",
        "s3://KEY:123/SECRET@bucket/x",
        "simplecache::s3://SECRET@bucket/x",
        "abfs://container:SECRET@account/x",
        "http://127.0.0.1:1/x.npy?token=SECRET",
    ],
)
def test_credentials_in_a_url_are_refused_without_being_shown(cli, s3, url):
    assert "environment" in cli.refuses("reduce", url, "out")
    assert "SECRET" not in cli.err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "url", ["abfs://photos@account.dfs.core.windows.net/a", "http://127.0.0.1:80/a@2x.png", "s3://bucket/10:30@2x.png"]
)
def test_other_at_signs_are_accepted(url):
    assert Location.from_path(url).url == url


def test_without_flock_a_stale_marker_does_not_block_and_writers_exclude_each_other(cli, monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    samples.write_zarr("x.zarr", samples.vectors())
    cli("reduce", "x.zarr", "y.zarr")
    monkeypatch.setattr(fcntl, "flock", fail_flock)
    monkeypatch.setenv("PCS_DASK_LEASE_SECONDS", "2")
    Path("y.zarr/_store/lock").write_text("4242\nanother-host\n")
    assert cli("reduce", "x.zarr", "y.zarr", "--overwrite")["rows"] == 60
    with lock(Location.from_path("y.zarr"), "store", Reporter()):
        assert "another run is writing" in cli.refuses("reduce", "x.zarr", "y.zarr", "--overwrite", status=1)


def test_one_spurious_404_neither_loses_a_lease_nor_takes_a_held_one(monkeypatch):
    monkeypatch.setenv("PCS_DASK_LEASE_SECONDS", "2")
    output = Location("memory://leased")

    def inject_404(patch, index):
        counter = itertools.count()
        for name, empty in (("read_if_present", None), ("list_names", [])):
            method = getattr(Location, name)
            patch.setattr(Location, name, lambda key, m=method, e=empty: e if next(counter) == index else m(key))

    for index in range(10):
        with monkeypatch.context() as patch:
            inject_404(patch, index)
            with lock(output, "store", Reporter()) as lease:
                lease.check()
    with lock(output, "store", Reporter()) as lease:
        for index in range(4):
            with monkeypatch.context() as patch:
                inject_404(patch, index)
                with pytest.raises(RunError, match="another run"), lock(output, "store", Reporter()):
                    pass
            lease.check()


def test_a_later_run_deletes_the_scratch_copies_of_a_killed_run_only(cli, tmp_path, monkeypatch):
    for name in ("tmp", "shared"):
        Path(name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    script = """
from pcs_dask import Job
from pcs_dask.engine.session import Session
from pcs_dask.sources.streams import Unpacked
with Session(Job(scratch="shared")) as session:
    (session.scratch / "copy").write(b"rows")
    unpacked = Unpacked(None, 2**30, None)
    input("ready\\n")
"""
    samples.write_zarr("x.zarr", samples.vectors())

    def count_copies_after_run():
        cli("sparsity", "x.zarr", "--scratch", "shared")
        return [len(list(Path(name).iterdir())) for name in ("tmp", "shared")]

    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        assert count_copies_after_run() == [1, 1]
        process.kill()
    assert count_copies_after_run() == [0, 0]
