"""Temporary files whose names identify their process, so that a later run can delete those of a killed one."""

import os
import re
import shutil
import socket
import tempfile
import time
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

from pcs_dask.errors import InputError, StorageError
from pcs_dask.storage.location import Location

SCRATCH_NAME = re.compile(r"pcs-dask-scratch-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-(?P<created>\d{1,12})-\w+")

MAX_AGE_SECONDS = 7 * 86_400
"""The age at which another host's scratch copy is deleted, since its process cannot be inspected."""


class ScratchDirectory:
    """A private local directory that is deleted with this object."""

    def __init__(self) -> None:
        delete_orphaned_scratch()
        self.path = tempfile.mkdtemp(prefix=get_scratch_prefix())
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def get_scratch_prefix() -> str:
    return f"pcs-dask-scratch-{_get_host_id()}-{os.getpid()}-{int(time.time())}-"


def delete_orphaned_scratch(parent: Location | None = None) -> None:
    """Delete the scratch copies in `parent`, by default the temporary directory, whose process has ended."""
    with suppress(OSError, InputError, StorageError):  # Cleanup never fails a run.
        parent = parent or Location.from_path(tempfile.gettempdir())
        for name in filter(_is_orphaned, parent.list_names()):
            with suppress(OSError):
                _delete_scratch(parent / name)


def _delete_scratch(location: Location) -> None:
    if not location.is_local:
        location.delete_tree()
    elif (path := Path(location.url)).is_dir(follow_symlinks=False):
        shutil.rmtree(path)  # Unlike `delete_tree`, it follows no link: any user can write to the parent.
    else:
        path.unlink()


def _is_orphaned(name: str) -> bool:
    if not (match := SCRATCH_NAME.fullmatch(name)):
        return False
    if match["host"] != _get_host_id():
        return time.time() - int(match["created"]) > MAX_AGE_SECONDS
    import psutil

    try:
        return bool(psutil.Process(int(match["pid"])).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _get_host_id() -> str:
    """Identify the scope of a process id: containers can share a host name, but not a PID namespace."""
    scope = socket.gethostname()
    with suppress(OSError):
        scope += str(Path("/proc/self/ns/pid").readlink())
    return f"{zlib.crc32(scope.encode()):08x}"
