"""A network's files: finding or downloading them, their digest, and reading their tensors. No code of theirs is run."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Registers bfloat16 with NumPy, for checkpoints saved in it.
import numpy as np
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_64

from pcs_dask.arrays import Floats
from pcs_dask.digests import digest
from pcs_dask.errors import InputError

FILE_PATTERNS = ("config.json", "model.safetensors", "model-*-of-*.safetensors", "tokenizer.json")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A name on Hugging Face, or an absolute directory."""
    revision: str | None
    """The commit on Hugging Face. None for a directory."""
    directory: Path

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Checkpoint:
        if (directory := Path(name).expanduser()).is_dir():
            checkpoint = cls(str(directory.absolute()), None, directory.absolute())
        else:
            directory = _download_snapshot(name, revision)
            checkpoint = cls(name, directory.name, directory)
        if not (directory / "config.json").is_file() or not checkpoint._list_weight_files():
            raise InputError(f"the network {name} needs config.json and model.safetensors; {directory} lacks one.")
        return checkpoint

    @cached_property
    def config(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.directory / "config.json").read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"config.json of the network {self.name} is not a JSON object: {error}") from None

    def compute_digest(self) -> str:
        return digest(
            [
                _compute_file_digest(path, (status := path.stat()).st_size, status.st_mtime_ns)
                for path in self._list_files()
            ]
        )

    def compute_tensor_digests(self) -> set[str]:
        """Return version 1's identity, a digest of the tensors: as saved, and as transformers 5 splits SwiGLU's."""
        saved: list[str] = []
        split: list[str] = []
        for name in self._readers:
            if not name.startswith("classifier."):
                saved.append(digest(tensor := self.read_tensor(name)))
                split += map(digest, np.split(tensor, 2)) if ".weights_in." in name else saved[-1:]
        return {digest(*sorted(saved)), digest(*sorted(split))}

    def has_tensor(self, name: str) -> bool:
        return name in self._readers

    def read_tensor(self, name: str, rows: slice = slice(None)) -> Floats:
        if name not in self._readers:
            raise InputError(f"the network {self.name} has no tensor {name}. Save it with save_pretrained.")
        return np.asarray(self._readers[name][rows], np.float32)

    @cached_property
    def _readers(self) -> dict[str, Any]:
        readers: dict[str, Any] = {}
        for path in self._list_weight_files():
            try:
                file = safe_open(path, "numpy")
            except SafetensorError as error:
                raise InputError(f"cannot read {path}: {error}. Delete it, and copy or download it again.") from None
            names, prefix = file.keys(), f"{self.config.get('model_type')}."  # A classifier's backbone has the prefix.
            readers |= {name.removeprefix(prefix): file.get_slice(name) for name in names}
        return readers

    def _list_files(self) -> list[Path]:
        return sorted(path for pattern in FILE_PATTERNS for path in self.directory.glob(pattern))

    def _list_weight_files(self) -> list[Path]:
        return [path for path in self._list_files() if path.suffix == ".safetensors"]


@cache
def _compute_file_digest(path: Path, _size: int, _modified_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest()


def _download_snapshot(name: str, revision: str | None) -> Path:
    """Return the snapshot's directory. One that is in the cache takes no request."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download

    download = partial(snapshot_download, name, revision=revision, allow_patterns=list(FILE_PATTERNS))
    try:
        with suppress(OSError):
            if _is_complete(cached := Path(download(local_files_only=True))):
                return cached
        return Path(download())
    except Exception as error:  # The hub and its HTTP client raise unrelated types.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise InputError(
            f"the network {name} is not a directory, and cannot be downloaded from Hugging Face: {reason}. Run "
            "`hf download NAME --local-dir DIRECTORY` on a machine with access, copy the directory here and to every "
            "worker, and pass --network DIRECTORY. For an existing output, copy that machine's HF_HOME instead."
        ) from None


def _is_complete(snapshot: Path) -> bool:
    """Another program may have cached only the files that it needed."""
    has_text_tower = b"siglip" in (snapshot / "config.json").read_bytes()
    return any(snapshot.glob("*.safetensors")) and (not has_text_tower or (snapshot / "tokenizer.json").exists())
