"""VLFeat's C library through ctypes: the oracle for the tests and the peer for the benchmarks."""

import ctypes as c
import ctypes.util

import numpy as np

PATH = ctypes.util.find_library("vl")
FLOAT = 1


class Filter(c.Structure):
    """The head of VlDsiftFilter. Its setters are inline functions, which the library does not export."""

    _fields_ = (
        *[(name, c.c_int) for name in ["width", "height", "step_x", "step_y", "min_x", "min_y", "max_x", "max_y"]],
        ("geometry", c.c_int * 5),
        ("flat_window", c.c_int),
        ("window", c.c_double),
        ("frames", c.c_int),
        ("dims", c.c_int),
        ("keypoints", c.POINTER(c.c_double)),
        ("descriptors", c.POINTER(c.c_float)),
    )


if PATH:
    lib = c.CDLL(PATH)
    lib.vl_dsift_new_basic.restype = c.POINTER(Filter)
    lib.vl_set_num_threads(c.c_size_t(1))


def pointer(array):
    return array.ctypes.data_as(c.c_void_p)


def dense_sift(grey, bin_size, step, start):
    """Return descriptors, with flat ones zeroed as PHOW does, and keypoints (x, y, scale, contrast)."""
    height, width = grey.shape
    smooth, size, sigma = np.empty_like(grey), c.c_size_t, c.c_double(bin_size / 6)
    lib.vl_imsmooth_f(pointer(smooth), size(width), pointer(grey), size(width), size(height), size(width), sigma, sigma)
    handle = lib.vl_dsift_new_basic(width, height, step, bin_size)
    state = handle.contents
    state.min_x = state.min_y = start
    state.flat_window, state.window = 1, 1.5
    lib._vl_dsift_update_buffers(handle)
    lib.vl_dsift_process(handle, pointer(smooth))
    descriptors = np.ctypeslib.as_array(state.descriptors, (state.frames, 128)).copy()
    keypoints = np.ctypeslib.as_array(state.keypoints, (state.frames, 4)).copy()
    lib.vl_dsift_delete(handle)
    descriptors[keypoints[:, 3] < 0.005] = 0
    return descriptors, keypoints


def phow(grey, step):
    scales = [dense_sift(grey, size, step, int(1.5 * (10 - size))) for size in (4, 6, 8, 10)]
    return tuple(np.vstack(parts) for parts in zip(*scales, strict=True))


def fisher(descriptors, weights, means, variances):
    arrays = [np.ascontiguousarray(a, np.float32) for a in (descriptors, weights, means, variances)]
    data, priors, centres, covariances = map(pointer, arrays)
    out = np.empty(2 * means.size, np.float32)
    gaussians, dims = map(c.c_size_t, means.shape)
    count = c.c_size_t(len(descriptors))
    lib.vl_fisher_encode(pointer(out), FLOAT, centres, dims, gaussians, covariances, priors, data, count, 0)
    return out
