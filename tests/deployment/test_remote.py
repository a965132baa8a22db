"""A scheduler and workers started apart, which share nothing with the driver but a bucket."""

import json
import platform
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, product
from pathlib import Path

import numpy as np
import pytest
import s3fs
from distributed import Security
from numpy.testing import assert_array_equal

import samples
from pcs_dask import open_store
from pcs_dask.errors import RunError
from pcs_dask.progress import Reporter
from pcs_dask.rows import Batch, Rows
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import lock
from processes import (
    BIN,
    background,
    command,
    free_port,
    is_listening,
    kill_process_tree,
    pcs_dask,
    pcs_dask_json,
    wait_until,
)
from results import assert_same_results

SMALL = ("--gaussians", 4, "--dims", 200)


def make_seaweed_command(port, directory):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "dummy-key", "secretKey": "dummy-secret-never-stored"}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *(
            "weed",
            "server",
            f"-dir={directory}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            *ports,
        ),
        *(
            "-s3",
            f"-s3.port={port}",
            f"-s3.port.grpc={free_port()}",
            "-s3.port.iceberg=0",
            f"-s3.config={directory}/s3.json",
            "-master.volumeSizeLimitMB=64",
        ),
    ]


class Flaky(BaseHTTPRequestHandler):
    """Passes requests on to the store, and answers some with an error of its own."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := self.server.fault(self.path):
            self.server.faults += 1
            headers, data = [("Content-Length", "0")], b""
        else:
            upstream = HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = upstream.getresponse()
            status, data = response.status, response.read()
            headers = [(k, v) for k, v in response.getheaders() if k.lower() not in ("transfer-encoding", "connection")]
            headers += [("Content-Length", str(len(data)))] * (response.getheader("Content-Length") is None)
            upstream.close()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward


@pytest.fixture(
    params=[pytest.param("moto", marks=pytest.mark.servers), pytest.param("seaweedfs", marks=pytest.mark.long)]
)
def bucket(request, tmp_path, monkeypatch):
    """Yield the proxy in front of an S3 server that has the bucket `data`."""
    if request.param == "seaweedfs" and not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed on PATH")
    port, directory = free_port(), tmp_path / "s3"
    directory.mkdir()
    server = (
        make_seaweed_command(port, directory)
        if request.param == "seaweedfs"
        else [BIN / "moto_server", "-H", "127.0.0.1", "-p", port]
    )
    with background(server, directory / "log", cwd=directory), ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as proxy:
        proxy.upstream, proxy.fault, proxy.faults, proxy.handle_error = port, lambda path: None, 0, lambda *_: None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        s3fs.S3FileSystem.clear_instance_cache()
        wait_until(lambda: is_listening(port))
        s3fs.S3FileSystem().mkdir("data")
        yield proxy
        proxy.shutdown()
    s3fs.S3FileSystem.clear_instance_cache()


@contextmanager
def dask_cluster(directory, workers, protocol="tcp"):
    """Yield the scheduler's address, a function that starts one more worker, and the workers."""
    port, numbers = free_port(), count()
    with ExitStack() as stack:

        def start(*arguments):
            (home := directory / f"node-{next(numbers)}").mkdir()
            loopback = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0")
            return stack.enter_context(background([BIN / "dask", *arguments, *loopback], home / "log", cwd=home))

        def add_worker():
            return start(
                "worker", f"{protocol}://127.0.0.1:{port}", "--nthreads", 1, "--memory-limit", "1GB", "--no-nanny"
            )

        start("scheduler", "--port", port, "--protocol", protocol)
        wait_until(lambda: is_listening(port))
        yield f"{protocol}://127.0.0.1:{port}", add_worker, [add_worker() for _ in range(workers)]


@pytest.mark.parametrize(
    "bucket",
    [pytest.param("moto", marks=pytest.mark.long), pytest.param("seaweedfs", marks=pytest.mark.servers)],
    indirect=True,
)
def test_the_whole_flow_survives_a_lost_worker_and_a_flaky_store(cli, photos, bucket, tmp_path):
    expected = cli("run", photos, "expected", *SMALL)
    files = s3fs.S3FileSystem(use_listings_cache=False)
    files.put(str(photos), "data/photos", recursive=True)
    shutil.rmtree(photos)
    requests, writing = count(1), threading.Event()

    def fault(path):
        if "features.zarr/vectors/c/" in path:
            writing.set()
        return 503 if next(requests) % 61 == 0 else None

    bucket.fault = fault
    with dask_cluster(tmp_path, 2) as (address, add_worker, workers):
        arguments = command("run", "s3://data/photos", "s3://data/out", *SMALL, "--scheduler", address, "--json")
        with background(arguments, "log") as driver:
            wait_until(lambda: writing.is_set() or driver.poll(), 180, 0.005)
            kill_process_tree(workers[0])
            add_worker()
            assert driver.wait(240) == 0, Path("log").read_text()
        bucket.fault = lambda path: None
        assert cli("verify", "s3://data/out", "--scheduler", address)["ok"]
    assert bucket.faults >= 5
    assert json.loads(Path("log.out").read_text())["ap"] == expected["ap"]
    assert_same_results("s3://data/out", "expected")
    written = b"".join(map(files.cat_file, files.find("data/out"))) + Path("log").read_bytes()
    assert b"dummy-secret" not in written


def test_vectors_grow_on_s3_and_an_error_is_not_a_hole(cli, bucket):
    array = samples.write_zarr("s3://data/x.zarr", samples.vectors())
    cli("reduce", "s3://data/x.zarr", "s3://data/y.zarr", "--allow-missing-chunks")
    array.append(samples.vectors(30, seed=1))
    bucket.fault = lambda path: 403 if "x.zarr/c/4/" in path else None
    cli.refuses("reduce", "s3://data/x.zarr", "s3://data/y.zarr", status=1)
    bucket.fault = lambda path: None
    assert cli("reduce", "s3://data/x.zarr", "s3://data/y.zarr")["new_rows"] == 30
    assert_array_equal(open_store("s3://data/y.zarr").vectors, array[:])
    assert "does not exist" in cli.refuses("sparsity", "s3://data/absent.zarr")


def test_one_of_many_writers_gets_the_lease_and_a_dead_one_loses_it(bucket, monkeypatch):
    monkeypatch.setenv("PCS_DASK_LEASE_SECONDS", "3")
    output = Location.from_path("s3://data/out")
    (output / "_store/leases/000000000007").write(b"a writer that was killed")
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(stack.enter_context, lock(output, "store", Reporter())) for _ in range(4)]
        errors = [attempt.exception() for attempt in attempts]
        assert sorted(type(error).__name__ for error in errors) == ["NoneType", *["RunError"] * 3]
        lease = attempts[errors.index(None)].result()
        with pytest.raises(RunError, match="another run"), lock(output, "store", Reporter()):
            pass
        lease.check()
    with lock(output, "store", Reporter()), pytest.raises(RunError, match="no longer holds"):
        lease.check()


@pytest.mark.servers
def test_a_cluster_that_cannot_do_the_work_is_a_message(cli, tmp_path, monkeypatch):
    samples.write_zarr("x.zarr", samples.vectors())
    assert "cannot reach" in cli.refuses(
        "sparsity", "x.zarr", "--scheduler", f"127.0.0.1:{free_port()}", "--wait", "1s", status=1
    )
    with dask_cluster(tmp_path, 0) as (address, add_worker, _):
        assert "no workers" in cli.refuses("sparsity", "x.zarr", "--scheduler", address, "--wait", "1s", status=1)
        add_worker()
        samples.write_zarr("memory://x.zarr", samples.vectors())
        assert "cannot read memory://x.zarr" in cli.refuses("sparsity", "memory://x.zarr", "--scheduler", address)
        for versions, expected in (((platform.python_version(), "99"), "this is 99"), (("3.99.0", ""), "Python 3.99")):
            monkeypatch.setattr(
                "pcs_dask.engine.cluster.startup.get_driver_versions", lambda versions=versions: versions
            )
            assert expected in cli.refuses("sparsity", "x.zarr", "--scheduler", address, status=1)


@pytest.mark.servers
def test_a_scheduler_behind_tls(tmp_path, monkeypatch):
    secrets = Security.temporary()
    (tmp_path / "cert").write_text(secrets.tls_ca_file)
    (tmp_path / "key").write_text(secrets.tls_client_key)
    samples.write_zarr(tmp_path / "x.zarr", samples.vectors())
    prefix = "DASK_DISTRIBUTED__COMM__TLS__"
    monkeypatch.setenv(f"{prefix}CA_FILE", str(tmp_path / "cert"))
    for role, part in product(("SCHEDULER", "WORKER", "CLIENT"), ("cert", "key")):
        monkeypatch.setenv(f"{prefix}{role}__{part.upper()}", str(tmp_path / part))
    with dask_cluster(tmp_path, 1, "tls") as (address, _, _):
        arguments = ("sparsity", tmp_path / "x.zarr", "--scheduler", address)
        assert pcs_dask_json(*arguments)["rows"] == 60
        monkeypatch.delenv(f"{prefix}CA_FILE")
        assert "cannot reach" in pcs_dask(*arguments, "--wait", "2s", status=1).stderr


@pytest.mark.servers
def test_a_named_cluster_class_scales_from_nothing_and_leaves_a_report(cli):
    samples.write_zarr("x.zarr", samples.vectors())
    Path("cluster.toml").write_text(
        '[cluster]\nclass = "distributed.LocalCluster"\n'
        "arguments = {n_workers = 0, threads_per_worker = 1}\nadapt = {minimum = 0, maximum = 2}\n"
    )
    cli("reduce", "x.zarr", "y.zarr", "--dims", 10, "--cluster", "cluster.toml", "--performance-report", "report.html")
    cli("reduce", "x.zarr", "local.zarr", "--dims", 10)
    assert_array_equal(open_store("y.zarr").vectors, open_store("local.zarr").vectors)
    assert "reduce-rows" in Path("report.html").read_text()


def test_remote_rows_are_read_while_the_last_ones_are_in_use():
    started = [threading.Event() for _ in range(3)]

    class Reader:
        def read(self, positions):
            for position in positions:
                started[position].set()
                yield Batch(np.full((1, 1), position), np.zeros(1, np.uint64))

    batches = Rows(Reader(), np.arange(3), 1, remote=True).iterate_matrices()
    assert next(batches) == 0
    assert started[1].wait(10)
    assert not started[2].is_set()
    assert list(batches) == [1, 2]


@pytest.mark.servers
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.long
def test_the_dashboard_names_the_stages(tmp_path):
    from playwright.sync_api import sync_playwright

    # The plots are drawn on a canvas, so the names are read from the data behind them.
    names = "Bokeh.documents.flatMap(d => [...d.all_models]).flatMap(m => [...(m.data?.name ?? [])]).map(String)"
    log, seen = tmp_path / "log", set()
    with sync_playwright() as playwright, background(command("demo", tmp_path / "demo"), log) as demo:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.route(lambda url: "//127.0.0.1:" not in url, lambda route: route.abort())
        page.goto(wait_until(lambda: re.search(r"dashboard: (\S+)", log.read_text()))[1])
        page.wait_for_function("window.Bokeh?.documents.length")
        while demo.poll() is None:
            seen |= {name.split("-")[0] for name in page.evaluate(names)}
            page.wait_for_timeout(100)
    assert {"extract", "reduce", "train"} <= seen
