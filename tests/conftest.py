import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before anything imports Prefect or boto: no user's profile, no real account, no reports home.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "FSSPEC_", "DASK_"))]:
    del os.environ[name]
HOME = tempfile.TemporaryDirectory(prefix="pcs-dask-tests-")
os.environ |= {
    "PREFECT_HOME": HOME.name,
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-never-stored",
    "AWS_DEFAULT_REGION": "us-east-1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PCS_DASK_CACHE": f"{HOME.name}/cache",
}

import samples  # noqa: E402
from mock_storage import serve_objects  # noqa: E402
from pcs_dask.cli.main import run_command  # noqa: E402
from pcs_dask.engine.session import Session  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@dataclass
class Cli:
    """Runs commands in this process."""

    capsys: pytest.CaptureFixture
    err: str = ""

    def text(self, *arguments, status=0):
        self.capsys.readouterr()
        code = run_command([str(argument) for argument in arguments])
        out, self.err = self.capsys.readouterr()
        assert code == status, self.err
        return out

    def __call__(self, *arguments, status=0):
        return json.loads(self.text(*arguments, "--json", status=status))

    def refuses(self, *arguments, status=2):
        """Return the error, which is one line."""
        self.text(*arguments, status=status)
        assert "Traceback" not in self.err
        assert self.err.splitlines()[-1].startswith("error: ")
        return self.err.splitlines()[-1]


def launch_without_prefect(start, call_flow, execute, job, reporter):
    with Session(job, reporter) as session, start(session) as work:
        return execute(work)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Here `run` and `compare` do their stages without Prefect, a cluster or a run's report, which take seconds.

    test_flow.py, test_schedule.py and test_remote.py run the real command.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # It is a third of a small run's time.
    monkeypatch.setattr("pcs_dask.flows.launch._launch", launch_without_prefect)
    return Cli(capsys)


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """The bucket `data` is the directory of that name."""
    import s3fs

    (tmp_path / "data").mkdir()
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    with serve_objects(tmp_path, is_s3=True) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def photos(tmp_path):
    return samples.class_directories(tmp_path / "photos")


@pytest.fixture(scope="session")
def real_data():
    if "PCS_DASK_DATA" not in os.environ:
        pytest.skip("set PCS_DASK_DATA to a directory that holds VOC2007")
    return Path(os.environ["PCS_DASK_DATA"])


@pytest.fixture
def small_chunks(monkeypatch):
    """Give a store of a few dozen rows several chunks."""
    monkeypatch.setattr("pcs_dask.engine.update.operation.MIN_CHUNK_BYTES", 2**15)
