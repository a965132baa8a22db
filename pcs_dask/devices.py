"""What `--device` resolves to on this machine."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from importlib.util import find_spec

from pcs_dask.errors import InputError

GPU_THREADS_PER_CORE = 2
"""A decoding thread waits for the GPU after each batch, so a core needs a second one."""


def resolve_device(device: str | None) -> str:
    """Return "cpu" or "cuda"."""
    if device == "cpu":
        return "cpu"
    if not (problem := _find_cuda_problem()):
        return "cuda"
    if device == "cuda":
        raise InputError(f"--device cuda cannot be used: {problem}. Otherwise pass --device cpu.")
    return "cpu"


def may_use_gpu(device: str | None) -> bool:
    """Return whether to plan for a GPU. "cuda" is not validated, since the workers may be on other machines."""
    return device == "cuda" or resolve_device(device) == "cuda"


def list_gpus() -> list[str]:
    """Return, for each usable GPU, the value of CUDA_VISIBLE_DEVICES that selects it."""
    count, visible = count_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def count_gpus() -> int:
    """Return the visible GPUs that PyTorch can use. Without an NVIDIA driver, PyTorch is not imported."""
    if _find_cuda_problem():
        return 0
    import torch

    return torch.cuda.device_count()


@cache
def _find_cuda_problem() -> str | None:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver. Run on one with a GPU"
    if not find_spec("torch"):
        return 'PyTorch is not installed. Run `pip install ".[deep]"` in the pcs-dask checkout, on every worker too'
    import torch

    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None
