"""The installed command and the servers that tests start, all on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


def command(*arguments):
    return [str(BIN / "pcs-dask"), *map(str, arguments)]


def pcs_dask(*arguments, status=0, env=None, cwd=None):
    done = subprocess.run(
        command(*arguments), capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd, timeout=800
    )
    assert done.returncode == status, done.stderr
    return done


def pcs_dask_json(*arguments, **options):
    return json.loads(pcs_dask(*arguments, "--json", **options).stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=90, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


def list_process_tree(process):
    """The process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def find_descendants(process, word):
    result = []
    for member in list_process_tree(process)[1:]:
        with suppress(psutil.Error):
            result += [member] * (word in " ".join(member.cmdline()))
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_process_tree(process):
    for member in list_process_tree(process):
        with suppress(psutil.NoSuchProcess):
            member.kill()


@contextmanager
def background(arguments, log, env=None, cwd=None, **options):
    """Run a process with its stderr in `log` and its stdout beside it; kill what is left of it at the end."""
    with Path(log).open("w") as err, Path(f"{log}.out").open("w") as out:
        process = subprocess.Popen(
            list(map(str, arguments)), stdout=out, stderr=err, env=os.environ | (env or {}), cwd=cwd, **options
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_process_tree(process)
        process.wait()
