"""Read-only installations, the container image, and options that cannot take effect."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pcs_dask
from processes import BIN

ROOT = Path(__file__).parents[2]


def test_kernels_run_without_any_writable_cache_directory(tmp_path):
    """A file in place of each directory blocks the superuser too."""
    package = tmp_path / "pcs_dask"
    shutil.copytree(Path(pcs_dask.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (blocker := package / "kernels/__pycache__").touch()
    (package / "kernels/example.py").write_text("from pcs_dask.kernels.jit import kernel\n@kernel\ndef f(x): return -x")
    env = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocker))
    script = "import pcs_dask.kernels.pcs; from pcs_dask.kernels.example import f; print(f(3))"
    assert subprocess.check_output([sys.executable, "-c", script], env=env, cwd=tmp_path, text=True) == "-3\n"


def test_the_image_has_the_project_python_a_scheduler_command_and_effective_malloc_settings():
    dockerfile = (ROOT / "cluster/Dockerfile").read_text()
    assert f"FROM python:{(ROOT / '.python-version').read_text().strip()}-slim" in dockerfile
    assert re.search(r"^COPY .*cluster/dask-scheduler /usr/local/bin/", dockerfile, re.MULTILINE)
    env = os.environ | dict(re.findall(r"(\w*MALLOC\w+)=(\d+)", dockerfile)) | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    assert "--host" in subprocess.check_output([ROOT / "cluster/dask-scheduler", "--help"], env=env, text=True)
    assert int(env["MALLOC_TRIM_THRESHOLD_"]) >= int(env["MALLOC_MMAP_THRESHOLD_"])  # A nanny keeps what is set.


@pytest.mark.parametrize(
    "options",
    [
        "--dims none --bytes 4",
        "--dims 8 --bytes 4",
        "--dims none --blocks 4",
        "--dims none --no-keep-features",
        "--labels labels.csv --labels none",
        "--labels none --C 1",
        "--labels none --test val",
        "--labels none --id-column name",
        "--scheduler 127.0.0.1:1 --workers 2",
        "--scheduler 127.0.0.1:1 --cluster cluster.toml",
        "--cluster cluster.toml --workers 2",
        "--features sift --network directory",
        "--features pixels --device cuda",
    ],
)
def test_an_option_that_cannot_take_effect_is_refused_with_both_names(cli, photos, options):
    message = cli.refuses("run", photos, "out", *options.split())
    assert all(flag in message for flag in re.findall(r"--\S+(?: none)?", options))
    assert not Path("out").exists()


def test_a_job_file_cannot_mix_label_files_with_none(cli):
    Path("job.toml").write_text('source = "photos"\ndir = "out"\nlabels = ["labels.csv", "none"]')
    assert "--labels none means no labels" in cli.refuses("run", "--config", "job.toml")
