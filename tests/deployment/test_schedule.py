"""Job files, and schedules on a real Prefect server."""

import json
import os
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pandas as pd
import pytest

import samples
from pcs_dask.flows.job_file import read_whole_job
from pcs_dask.flows.server import start_server
from pcs_dask.storage.location import Location
from processes import (
    BIN,
    background,
    command,
    find_descendants,
    free_port,
    is_listening,
    kill_process_tree,
    pcs_dask,
    pcs_dask_json,
    wait_until,
)

JOB = 'source = "photos"\ndir = "out"\ngaussians = 4\ndims = 200\nworkers = 1\n'


def test_a_job_file_counts_paths_from_itself_and_yields_to_the_command_line(cli, tmp_path):
    samples.class_directories(tmp_path / "jobs/photos")
    Path("jobs/job.toml").write_text(
        JOB + "C = 2\nclass-weight = 'balanced'\nlabels = 'photos'\n", encoding="utf-8-sig"
    )
    result = cli("run", "--config", "jobs/job.toml", "--dims", 100)
    assert (result["directory"], result["dims"], result["C"]) == (str(tmp_path / "jobs/out"), 100, 2)
    assert cli("status", "jobs/out/model")["settings"]["class_weight"] == "balanced"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("blcks = 3", "Did you mean 'blocks'"),
        ("bits = 3", "bits must be 32, 8, 4, 2 or 1, not 3"),
        ("blocks = 0", "at least 1"),
        ("[", "not valid TOML"),
        ("seed = true", "seed"),
    ],
)
def test_a_wrong_job_file_names_its_mistake(cli, line, message):
    Path("job.toml").write_text(JOB + line)
    assert message in cli.refuses("run", "--config", "job.toml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "--cron"),
        (("--cron", "nightly"), "not a cron"),
        (("--cron", "0 2 * * *", "--timezone", "Mars"), "not a time zone"),
    ],
)
def test_a_wrong_schedule_is_refused_before_anything_starts(cli, options, message):
    Path("job.toml").write_text(JOB)
    assert message in cli.refuses("schedule", "job.toml", *options)


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[2].glob("[fc]*/*.toml")), ids=lambda path: path.name)
def test_the_example_job_files_are_valid(file):
    source, directory, _ = read_whole_job(Location.from_path(file))
    assert source != directory


def post_api(api, path, **body):
    """`api` is a port and a secret."""
    url, credentials = f"http://127.0.0.1:{api[0]}/api/{path}", tuple(api[1].split(":"))
    for _ in range(5):  # Prefect answers 503 while its SQLite file is locked, and its own client retries too.
        if (response := httpx.post(url, json=body, auth=credentials, timeout=30, trust_env=False)).status_code != 503:
            break
    return response.raise_for_status().json()


def list_states(api):
    return [run["state"]["name"] for run in post_api(api, "flow_runs/filter", sort="EXPECTED_START_TIME_ASC")]


def read_tagged_ids(directory):
    return (
        set(pd.read_parquet(directory / "out/tags").id)
        if (directory / "out/tags/part-00000000.parquet").exists()
        else set()
    )


@pytest.mark.servers
def test_a_schedule_fires_and_tags_new_images_also_after_a_kill(photos, tmp_path):
    (job := tmp_path / "job.toml").write_text(JOB)
    port, env = free_port(), {"PREFECT_HOME": str(tmp_path / "home"), "PREFECT_RUNNER_POLL_FREQUENCY": "2"}
    arguments = command("schedule", job, "--cron", "* * * * * */20", "--timezone", "Europe/Athens", "--port", port)
    with background(arguments, tmp_path / "log", env) as serving:
        wait_until(lambda: "in the foreground" in (tmp_path / "log").read_text(), 240)
        assert f"http://127.0.0.1:{port}" in (tmp_path / "log").read_text()
        secret_path = Path(re.search(r"password is in (\S+)\)", (tmp_path / "log").read_text())[1])
        assert secret_path.parent.stat().st_mode & 0o077 == 0
        api = port, secret_path.read_text()
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            list_states((port, "pcs-dask:wrong"))
        wait_until(lambda: "Completed" in list_states(api), 180, 1)
        samples.add_image(photos, "dots", 70, "new.png")
        worker = wait_until(lambda: find_descendants(serving, "spawn_main"), 120)[0]
        kill_process_tree(worker.parent())
        wait_until(lambda: "Crashed" in list_states(api), 60, 1)
        samples.add_image(photos, "stripes", 71, "newer.png")
        wait_until(lambda: {"new.png", "newer.png"} <= read_tagged_ids(tmp_path), 180, 1)
        artifacts = {artifact["key"]: json.loads(artifact["data"]) for artifact in post_api(api, "artifacts/filter")}
        assert [row["concept"] for row in artifacts["pcs-dask-ap"]] == list(samples.PATTERNS)
        assert {"new_rows", "drift"} <= set(artifacts["pcs-dask-summary"][0])
        assert {task["name"].split("-")[0] for task in post_api(api, "task_runs/filter")} == {
            "extract",
            "reduce",
            "train",
            "evaluate",
            "tag",
            "report",
        }
        serving.send_signal(signal.SIGKILL)
        members = find_descendants(serving, "")
        wait_until(lambda: not is_listening(port), 20)
        for member in members:
            kill_process_tree(member)
    pcs_dask("status", tmp_path / "out", "--max-age", "26h")


@pytest.fixture
def webhook():
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", received
        server.shutdown()


@pytest.mark.servers
@pytest.mark.long
def test_a_work_pool_runs_jobs_and_tells_of_failures(photos, tmp_path, webhook):
    (job := tmp_path / "job.toml").write_text(JOB + 'labels = "none"\n')
    with start_server(tmp_path / "prefect.db") as server:
        server.wait()
        api = server.port, server.secret
        env = {"PREFECT_API_URL": f"{server.url}/api", "PREFECT_API_AUTH_STRING": server.secret}
        post_api(api, "work_pools/", name="pool", type="process")
        save = f"from prefect.blocks.notifications import CustomWebhookNotificationBlock as B; B(name='n', url='{webhook[0]}', json_data={{'s': '{{{{subject}}}}'}}).save('alerts')"  # noqa: E501
        with background([BIN / "python", "-c", save], tmp_path / "save", env) as saving:
            assert saving.wait() == 0
        register = ("schedule", job, "--work-pool", "pool", "--notify", "custom-webhook/alerts", "--cron")
        pcs_dask(*register, "0 2 29 2 *", env=env)
        pcs_dask(*register, "0 3 29 2 *", env=env)
        (deployment,) = post_api(api, "deployments/filter")
        assert [entry["schedule"]["cron"] for entry in deployment["schedules"]] == ["0 3 29 2 *"]

        def night(**parameters):
            run = post_api(api, f"deployments/{deployment['id']}/create_flow_run", parameters=parameters)

            def ended():
                state = post_api(api, "flow_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})[0]["state"]
                return state["type"] in ("COMPLETED", "FAILED", "CRASHED") and state["name"]

            return wait_until(ended, 120, 1)

        worker = [BIN / "prefect", "worker", "start", "--pool", "pool", "--install-policy", "never"]
        env |= {"PREFECT_WORKER_QUERY_SECONDS": "1", "PATH": f"{BIN}:{os.environ['PATH']}"}
        with background(worker, tmp_path / "worker", env, cwd=tmp_path):
            assert night(timeout="1s") == "TimedOut"
            assert night(job_file=str(tmp_path / "absent.toml")) == "Failed"
            assert night() == "Completed"
        assert [next(word for word in ("TimedOut", "Failed") if word in text) for text in webhook[1]] == [
            "TimedOut",
            "Failed",
        ]
        assert list(pcs_dask_json("status", tmp_path / "out")["parts"]) == ["features.zarr", "reduced.zarr"]
        pcs_dask("schedule", job, "--remove", env=env)
        assert post_api(api, "deployments/filter") == []
