"""Choosing the runtime for this machine, and loading a tower into it once a process."""

from __future__ import annotations

import shutil
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from pcs_dask.arrays import Array
from pcs_dask.devices import resolve_device
from pcs_dask.digests import digest
from pcs_dask.kernels.features import int16_product
from pcs_dask.steps.features.networks.checkpoint import Checkpoint
from pcs_dask.steps.features.networks.cpu import Float32Runtime, Int16Runtime
from pcs_dask.steps.features.networks.forward import Runtime
from pcs_dask.steps.features.networks.towers import Architecture, NamedArrays, convert_tower
from pcs_dask.storage.cache_directory import get_cache_directory

CACHE_VERSION = 1
"""Increment it when the converted arrays change."""

_runtimes: dict[tuple[str, bool, str, int], Runtime] = {}
_lock = threading.Lock()


def load_runtime(checkpoint: Checkpoint, device: str, product_bits: int = 16, is_text: bool = False) -> Runtime:
    """Return the fastest runtime whose matrix products have operands of at least `product_bits`, 16 or 32."""
    with _lock:
        key = (checkpoint.compute_digest(), is_text, resolve_device(device), product_bits)
        if key not in _runtimes:
            _runtimes[key] = _create_runtime(checkpoint, *key)
        return _runtimes[key]


def _create_runtime(
    checkpoint: Checkpoint, files_digest: str, is_text: bool, device: str, product_bits: int
) -> Runtime:
    architecture = Architecture.from_checkpoint(checkpoint, is_text)
    arrays = convert_tower(checkpoint, architecture)
    if device == "cuda":
        from pcs_dask.steps.features.networks.gpu.runtime import TorchRuntime

        return TorchRuntime(architecture, arrays, product_bits)
    runtime_class = Int16Runtime if product_bits == 16 and int16_product.IS_SUPPORTED else Float32Runtime
    name = f"{files_digest}-{'text' if is_text else 'image'}-{runtime_class.format_name}-v{CACHE_VERSION}"
    try:
        packed = _map_or_write_arrays(get_cache_directory() / "networks" / name, runtime_class.pack_arrays(arrays))
    except (OSError, RuntimeError):  # No writable home directory, or a full disk: each process converts for itself.
        packed = dict(runtime_class.pack_arrays(convert_tower(checkpoint, architecture)))
    return runtime_class(architecture, packed)


def _map_or_write_arrays(directory: Path, arrays: NamedArrays) -> dict[str, Array]:
    """Return the arrays memory-mapped from `directory`, so that the processes of a machine share one copy."""
    if mapped := _map_arrays(directory):
        return mapped
    with FileLock(directory.with_suffix(".lock")):
        if mapped := _map_arrays(directory):
            return mapped
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        digests = {}
        for name, array in arrays:
            np.save(directory / f"{name}.npy", np.ascontiguousarray(array))
            digests[name] = digest(array)
        (directory / "checksum").write_text(digest(digests))
        if mapped := _map_arrays(directory):
            return mapped
    raise OSError(f"{directory} does not match its checksum")


def _map_arrays(directory: Path) -> dict[str, Array] | None:
    """Return None if the directory is absent, incomplete or corrupt."""
    with suppress(OSError, ValueError, EOFError):
        checksum = (directory / "checksum").read_text()
        arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in directory.glob("*.npy")}
        if digest({name: digest(array) for name, array in arrays.items()}) == checksum:
            return arrays
    return None
