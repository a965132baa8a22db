"""Joining the small batches of many decoding threads into large ones for one GPU."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import torch

from pcs_dask.arrays import Array
from pcs_dask.errors import RunError

MAX_BATCH_IMAGES = 256
BATCH_MULTIPLE = 16
"""Batches are padded to a multiple of this, since each size is captured as its own CUDA graph."""

Tensors = tuple[torch.Tensor, ...]


class Batcher:
    """Applies `function`, from pixels to tensors with a row for each image, on behalf of any number of threads.

    A thread uploads its pixels and waits for the device. The thread that gets it computes every waiting request.
    """

    def __init__(self, function: Callable[[torch.Tensor], Tensors], device: torch.device, lock: threading.Lock) -> None:
        self.max_batch_images = MAX_BATCH_IMAGES
        self._function, self._device, self._lock = function, device, lock
        self._requests: deque[tuple[torch.Tensor, Future[Tensors]]] = deque()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor, Tensors]] = {}
        self._call_count = 0
        # Its own stream, so that other threads' transfers overlap the computation.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, pixels: Array) -> tuple[Array, ...]:
        future: Future[Tensors] = Future()
        self._requests.append((torch.from_numpy(pixels).to(self._device), future))
        with self._lock:
            if not future.done():
                self._serve_requests()
        return tuple(tensor.cpu().numpy() for tensor in future.result())

    def _serve_requests(self) -> None:
        batches, futures = zip(*[self._requests.popleft() for _ in range(len(self._requests))], strict=True)
        try:
            outputs = [tensor.split([len(batch) for batch in batches]) for tensor in self._compute(batches)]
        except BaseException as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, *tensors in zip(futures, *outputs, strict=True):
                future.set_result(tuple(tensors))

    def _compute(self, batches: Tensors) -> Tensors:
        """Running out of device memory halves the batch size, for this and all later calls."""
        while True:
            try:
                with torch.inference_mode(), torch.cuda.stream(self._stream):
                    parts = [self._apply(part) for part in torch.cat(batches).split(self.max_batch_images)]
                    outputs = tuple(torch.cat(tensors) for tensors in zip(*parts, strict=True))
                if self._stream:
                    self._stream.synchronize()
                return outputs
            except torch.OutOfMemoryError:
                self.max_batch_images = min(self.max_batch_images, sum(map(len, batches))) // 2
            self._graphs.clear()
            torch.cuda.empty_cache()
            if not self.max_batch_images:
                self.max_batch_images = 1
                raise RunError("the GPU has no memory for one image. Free some, or pass --device cpu.")

    def _apply(self, pixels: torch.Tensor) -> Tensors:
        """Replay a CUDA graph: launching each kernel from Python would compete with the decoders for the GIL."""
        self._call_count += 1
        if not self._stream or self._call_count == 1:  # A function that is called once does not repay a capture.
            return self._function(pixels)
        size = min(-(-len(pixels) // BATCH_MULTIPLE) * BATCH_MULTIPLE, self.max_batch_images)
        if size not in self._graphs:
            self._graphs[size] = self._capture_graph(pixels.new_zeros((size, *pixels.shape[1:])))
        graph, inputs, outputs = self._graphs[size]
        inputs[: len(pixels)] = pixels
        graph.replay()
        return tuple(tensor[: len(pixels)].clone() for tensor in outputs)

    def _capture_graph(self, inputs: torch.Tensor) -> tuple[torch.cuda.CUDAGraph, torch.Tensor, Tensors]:
        self._function(inputs)  # Libraries choose their kernels on the first call, which cannot be captured.
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other, _, _ in self._graphs.values()), None)
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            outputs = self._function(inputs)
        return graph, inputs, outputs
