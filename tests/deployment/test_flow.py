"""The real `run`: Prefect, a local Dask cluster, and processes that die."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil
import pytest
from distributed import Client

import samples
from pcs_dask import average_precision
from processes import (
    background,
    command,
    find_descendants,
    free_port,
    is_alive,
    kill_process_tree,
    list_process_tree,
    pcs_dask,
    pcs_dask_json,
    wait_until,
)
from results import assert_published_rows_are_written, assert_same_results

SMALL = ("--gaussians", 4, "--dims", 200)


@pytest.mark.servers
def test_the_demo_learns_and_stays_on_loopback_behind_a_proxy(tmp_path):
    addresses, members = set(), set()
    env = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": ""}
    with background(command("demo", tmp_path / "demo", "--json"), tmp_path / "log", env) as demo:
        while demo.poll() is None:
            for member in list_process_tree(demo):
                members.add(member)
                with suppress(psutil.Error):
                    addresses |= {end.ip for c in member.net_connections() for end in (c.laddr, c.raddr) if end}
            time.sleep(0.2)
    log = (tmp_path / "log").read_text()
    assert demo.returncode == 0, log
    assert json.loads((tmp_path / "log.out").read_text())["map"] > 0.8  # Chance is 0.2.
    assert re.search(r"dashboard: http://127\.0\.0\.1:\d+", log)
    assert addresses == {"127.0.0.1"}
    wait_until(lambda: not any(map(is_alive, members)), 20)


@pytest.mark.servers
def test_a_killed_driver_leaves_nothing_running_and_workers_do_not_matter(cli, photos, tmp_path):
    cli("run", photos, "expected", *SMALL, "--workers", 1)
    arguments = ("run", photos, tmp_path / "out", *SMALL, "--workers", 3)
    with background(command(*arguments), "log") as driver:
        wait_until(lambda: (tmp_path / "out/features.zarr/zarr.json").exists() or driver.poll())
        assert "another run is writing" in cli.refuses(*arguments, status=1)
        members = list_process_tree(driver)
        driver.kill()
    assert len(members) >= 5
    wait_until(lambda: not any(map(is_alive, members)), 20)
    pcs_dask(*arguments)
    assert_same_results("out", "expected")
    idle = pcs_dask(*arguments, "--json")
    assert "dashboard" not in idle.stderr
    assert json.loads(idle.stdout)["report"].endswith("report.html")


@pytest.mark.servers
def test_a_stage_is_retried_only_after_a_transient_error(tmp_path):
    script = """
from prefect import flow
from pcs_dask.errors import StorageError
from pcs_dask.flows import tasks
from pcs_dask.flows.launch import connected
from pcs_dask.flows.server import start_server

tasks.RETRY_DELAYS_SECONDS = [0, 0]
errors = [StorageError("fatal"), None, StorageError("busy", transient=True)]

def stage(rows):
    if error := errors.pop():
        raise error
    return rows

@flow
def two_stages():
    print(tasks.call_as_task("first", stage, [1, 2]))
    tasks.call_as_task("second", stage, [])

with start_server() as server, connected(server):
    print(two_stages(return_state=True).message)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path).splitlines()
    assert printed[0] == "[1, 2]"
    assert printed[1].endswith("StorageError: fatal")


@pytest.mark.servers
def test_a_running_job_admits_no_other_client_and_ctrl_c_leaves_nothing(tmp_path):
    photos = samples.class_directories(tmp_path / "photos", each=100)
    archive = shutil.make_archive(str(tmp_path / "photos"), "gztar", photos)  # It is unpacked into a scratch copy.
    (temporary_directory := tmp_path / "tmp").mkdir()
    arguments, log = command("run", archive, tmp_path / "out", "--workers", 1), tmp_path / "log"
    with background(arguments, log, {"TMPDIR": str(temporary_directory)}, process_group=0) as driver:
        wait_until(lambda: "extract:" in log.read_text() or driver.poll(), 180)
        dashboard = re.search(r"dashboard: (http://[\d.:]+)", log.read_text())[1]
        assert httpx.get(f"{dashboard}/status", timeout=60, trust_env=False).status_code == 200
        workers_page = httpx.get(f"{dashboard}/info/main/workers.html", timeout=60, trust_env=False).text
        scheduler = re.search(r"Scheduler (tls://[\d.:]+)", workers_page)[1]
        with pytest.raises(OSError, match="connect|closed"):  # noqa: RUF043
            Client(scheduler.replace("tls://", "tcp://"), timeout=1)
        (server,) = find_descendants(driver, "flows.server")
        port = next(c.laddr.port for c in server.net_connections() if c.status == "LISTEN")
        assert httpx.post(f"http://127.0.0.1:{port}/api/flows/filter", timeout=60, trust_env=False).status_code == 401
        assert list(temporary_directory.glob("pcs-dask-*"))
        members, line_count = list_process_tree(driver), len(log.read_text().splitlines())
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(90) == 130, log.read_text()
    lines = [line for line in log.read_text().splitlines()[line_count:] if not line.startswith("extract")]
    assert lines == ["interrupted: the finished work is kept; repeat the command to resume."]
    wait_until(lambda: not any(map(is_alive, members)), 5)
    assert not list(temporary_directory.glob("pcs-dask-*"))


@pytest.mark.servers
def test_a_stale_prefect_url_is_named_with_its_cause(tmp_path):
    samples.write_zarr(tmp_path / "x.zarr", samples.vectors())
    address = f"127.0.0.1:{free_port()}"
    env = {"PREFECT_API_URL": f"http://user:SECRET@{address}/api"}
    stderr = pcs_dask("run", tmp_path / "x.zarr", tmp_path / "out", "--workers", 1, env=env, status=1).stderr
    assert f"http://{address}/api (ConnectError" in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
    assert "SECRET" not in stderr


@pytest.mark.servers
def test_bad_input_inside_the_flow_is_one_line(tmp_path):
    rows = samples.vectors()
    rows[9, 9] = float("nan")
    samples.write_zarr(tmp_path / "x.zarr", rows)
    done = pcs_dask("run", tmp_path / "x.zarr", tmp_path / "out", status=2)
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: row 9 of")


def test_help_and_workers_import_little():
    heavy = "print(sorted({'numpy', 'prefect', 'sklearn', 'pandas'} & set(sys.modules)))"
    for module, allowed in (
        ("cli.main", []),
        ("commands.status; assert 'numba' not in sys.modules", ["numpy"]),
        ("engine.update.partitions, pcs_dask.steps.projections.pcs", ["numpy"]),
    ):
        script = f"import sys, pcs_dask.{module}; {heavy}"
        assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(allowed)


@pytest.mark.long
def test_fifty_sigkills(tmp_path):
    """Each kill hits the driver or a worker at a random moment after the first write; it takes a few to finish."""
    photos, rng, kills = samples.class_directories(tmp_path / "photos", each=150), random.Random(0), 0
    out, options = tmp_path / "out", ("--gaussians", 16, "--dims", 4096)
    seconds = sum(
        s["seconds"] for s in pcs_dask_json("run", photos, tmp_path / "expected", *options)["stages"].values()
    )
    while kills < 50:
        with background(command("run", photos, out, *options), tmp_path / "log") as driver:
            wait_until(lambda: re.search("extract:|up to date", (tmp_path / "log").read_text()) or driver.poll())
            while driver.poll() is None:
                time.sleep(rng.uniform(0, seconds / 2))
                if driver.poll() is None and (workers := find_descendants(driver, "spawn_main")):
                    with suppress(psutil.NoSuchProcess):
                        rng.choice([driver.kill, lambda: kill_process_tree(driver), *[rng.choice(workers).kill] * 2])()
                        kills += 1
                for store in ("features.zarr", "reduced.zarr"):
                    assert_published_rows_are_written(out / store)
        assert driver.returncode in (0, -9), (tmp_path / "log").read_text()
        if driver.returncode == 0 or kills >= 50:
            pcs_dask("run", photos, out, *options)
            assert_same_results(out, tmp_path / "expected")
            pcs_dask("verify", out)
            shutil.rmtree(out)


@pytest.mark.real
@pytest.mark.long
def test_voc_2007(real_data, tmp_path):
    result = pcs_dask_json("run", real_data / "VOC2007", tmp_path / "out", "--train", "train", "--test", "val")
    assert result["map"] >= 0.51
    assert result["dims"] <= 327_680 / 8
    labels = ("--labels", real_data / "VOC2007")
    pcs_dask("train", tmp_path / "out/features.zarr", tmp_path / "full", *labels)
    full = pcs_dask_json("evaluate", tmp_path / "full", tmp_path / "out/features.zarr", *labels)
    assert result["map"] >= full["map"] - 0.015
    model, others = tmp_path / "out/model", real_data / "caltech-101"
    planes, cups = (pcs_dask_json("predict", model, others / name)["predictions"] for name in ("airplanes", "cup"))
    scores = [row["scores"]["aeroplane"] for row in planes + cups]
    assert average_precision([1] * len(planes) + [0] * len(cups), scores) > 0.9
    (photo,) = pcs_dask_json("predict", model, others / "airplanes" / planes[0]["id"])["predictions"]
    assert photo["scores"] == pytest.approx(planes[0]["scores"], abs=1e-4)
    shutil.rmtree(tmp_path / "out")
