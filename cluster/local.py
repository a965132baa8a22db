"""The parts of compose.yaml as local processes on loopback, until Ctrl-C. `make cluster` runs this.

The S3 store is SeaweedFS if `weed` is on PATH, and otherwise moto, which keeps its data in memory.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

BIN = Path(sys.executable).parent
HOME = Path(".cluster").absolute()
HOST = "127.0.0.1"
S3, SCHEDULER, DASHBOARD, PREFECT = 8333, 8786, 8787, 4200


def get_commands() -> dict[str, str]:
    weed = f"weed server -dir=. -ip={HOST} -ip.bind={HOST} -master.telemetry=false -s3 -s3.port={S3} -s3.port.iceberg=0"
    return {
        "s3": weed if shutil.which("weed") else f"moto_server -H {HOST} -p {S3}",
        "scheduler": f"dask scheduler --host {HOST} --port {SCHEDULER} --dashboard-address {HOST}:{DASHBOARD}",
        "workers": f"dask worker {HOST}:{SCHEDULER} --host {HOST} --dashboard-address {HOST}:0 "
        "--nworkers 2 --nthreads 1",
        "prefect": f"prefect server start --host {HOST} --port {PREFECT}",
    }


def is_port_in_use(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return True
    return False


def main() -> None:
    if busy_ports := [port for port in (S3, SCHEDULER, DASHBOARD, PREFECT) if is_port_in_use(port)]:
        sys.exit(f"error: port {busy_ports[0]} is in use.")
    HOME.mkdir(mode=0o700, exist_ok=True)
    shared = {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{S3}",
        "AWS_ACCESS_KEY_ID": "pcs-dask",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        "AWS_EC2_METADATA_DISABLED": "true",
        "PREFECT_API_URL": f"http://{HOST}:{PREFECT}/api",
        "DO_NOT_TRACK": "1",
    }
    (HOME / "env").write_text("".join(f"export {name}={value}\n" for name, value in shared.items()))
    os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ |= shared | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PREFECT_HOME": str(HOME / "prefect"),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{PREFECT}",
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        processes = {name: start_service(name, command, stack) for name, command in get_commands().items()}
        announced = False
        while all(process.poll() is None for process in processes.values()):
            if not announced and all(map(is_port_in_use, (S3, SCHEDULER, PREFECT))):
                announced = announce_cluster()
            time.sleep(0.5)
        ended = next(name for name, process in processes.items() if process.poll() is not None)
        sys.exit(f"error: {ended} has stopped; see {HOME / ended / 'log'}.")


def start_service(name: str, command: str, stack: ExitStack) -> subprocess.Popen:
    (HOME / name).mkdir(exist_ok=True)
    log = stack.enter_context((HOME / name / "log").open("w"))
    process = stack.enter_context(subprocess.Popen(command.split(), cwd=HOME / name, stdout=log, stderr=log))
    stack.callback(process.terminate)
    return process


def announce_cluster() -> bool:
    import s3fs

    s3fs.S3FileSystem().makedirs("pcs-dask", exist_ok=True)
    print(f"Dask dashboard http://{HOST}:{DASHBOARD}, Prefect UI http://{HOST}:{PREFECT}. In another shell:")
    print(f"  . .cluster/env && pcs-dask demo s3://pcs-dask/demo --scheduler {HOST}:{SCHEDULER}", flush=True)
    return True


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("stopped")
