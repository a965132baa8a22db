"""A Prefect server on loopback that ends with the process that started it, however that ends."""

import asyncio
import os
import secrets
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from importlib.metadata import version
from pathlib import Path
from typing import IO

import numpy as np

from pcs_dask.errors import RunError
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import CorruptionError
from pcs_dask.storage.scratch import get_scratch_prefix
from pcs_dask.storage.zarr_keys import encode_numbers, read_chunk

START_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class Server:
    port: int
    log: IO[bytes]
    secret: str = field(repr=False)
    """The API's `user:password`. Other users of the machine can connect to loopback, and the API can run code."""

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait(self) -> None:
        """The socket listens from the start, so one request returns as soon as the server is up or has died."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=START_TIMEOUT_SECONDS)
        try:
            connection.request("GET", "/api/health")
            connection.getresponse()
        except (OSError, HTTPException) as error:
            self.log.seek(0)
            last_line = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"the Prefect server did not start: {last_line or error}") from None
        finally:
            connection.close()


@contextmanager
def start_server(database: Path | None = None, port: int = 0, secret: str | None = None) -> Iterator[Server]:
    """With a database, it is a full server with schedules and a UI. Without, it only records one run."""
    with ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix=get_scratch_prefix(), ignore_cleanup_errors=True))
        )
        log = stack.enter_context((directory / "log").open("w+b"))
        with _listen(port) as listener:
            server = Server(listener.getsockname()[1], log, secret or generate_secret())
            settings = {
                "PREFECT_HOME": str(directory),
                "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database or directory / 'prefect.db'}",
                "PREFECT_SERVER_API_AUTH_STRING": server.secret,
                "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
                "PREFECT_SERVER_UI_ENABLED": str(bool(database)),
                "PREFECT_SERVER_UI_API_URL": f"{server.url}/api",
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(directory / "ui"),
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
                # Any other web page that the user has open could otherwise start code through the API.
                "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": server.url,
                "PREFECT_API_BLOCKS_REGISTER_ON_START": str(bool(database)),
                "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": str(bool(database)),
            }
            inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), "full" if database else "one-run"],
                env=inherited | settings,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C must leave it up to record that the run was cancelled.
            )
        with process:
            try:
                yield server
            finally:
                process.kill()  # SQLite's journal makes this safe, and it saves seconds of shutdown.
                process.wait()


def generate_secret() -> str:
    return f"pcs-dask:{secrets.token_urlsafe(24)}"


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))


def _serve(descriptor: int, full: bool) -> None:
    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        shutil.rmtree(os.environ["PREFECT_HOME"], ignore_errors=True)  # A killed parent cannot.
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    import uvicorn
    from prefect.server.api.server import create_app

    if not full:
        _prepare_database(Path(os.environ["PREFECT_HOME"], "prefect.db"))
    config = uvicorn.Config(create_app(ephemeral=not full, final=True), log_level="error", lifespan="on")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def _prepare_database(database: Path) -> None:
    """Prefect's migrations are most of its start-up, so the empty database that they lead to is cached."""
    from prefect.server.database import provide_database_interface

    # Unlike `Path.expanduser`, this does not raise for a user without a home directory.
    directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    cache_home = Location.from_path(directory if Path(directory).is_absolute() else database.parent)
    cached = cache_home / f"pcs-dask/prefect-{version('prefect')}.db.crc"
    with suppress(OSError, CorruptionError):
        database.write_bytes(read_chunk(cached).data)
        return
    asyncio.run(provide_database_interface().create_db())
    with suppress(OSError), closing(sqlite3.connect(database)) as connection:
        cached.write(*encode_numbers(np.frombuffer(connection.serialize(), np.uint8)))


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2] == "full")
