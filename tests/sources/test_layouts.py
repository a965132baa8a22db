"""However a Zarr array is chunked, it gives the same rows within the same memory."""

import tracemalloc

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec

import samples
from pcs_dask import Job, open_store
from pcs_dask.commands.reduce import reduce
from pcs_dask.engine.session import Session
from pcs_dask.storage.location import Location


def shrink_limits(patch, size):
    """Scale every buffer down, so that a small array is as awkward as a huge one."""
    patch.setattr("pcs_dask.engine.reading.MAX_ROW_GROUP_BYTES", 4 * size)
    patch.setattr("pcs_dask.sources.vectors.formats.zarr_arrays.STREAMED_CHUNK_BYTES", 4 * size)
    patch.setattr("pcs_dask.engine.update.operation.MAX_CHUNK_BYTES", size)
    patch.setattr("pcs_dask.sources.streams.IN_MEMORY_BYTES", 4 * size)
    patch.setattr("pcs_dask.sources.vectors.formats.raw.PAGE_BYTES", size // 16)
    patch.setattr("pcs_dask.sources.vectors.formats.sparse.STREAMED_VALUES", size // 4)
    for module in ("arrays", "matrix", "staged", "files", "formats.zarr_arrays", "formats.sparse", "formats.parquet"):
        patch.setattr(f"pcs_dask.sources.vectors.{module}.BATCH_BYTES", size)


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    chunks=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    dtype=st.sampled_from(["<f4", ">f8", "<f2", "u1", ">i2"]),
    form=st.sampled_from(["zstd", "raw", "gzip", "crc", "blosc", "shards", "v2", "v2 fortran"]),
    transpose=st.booleans(),
)
def test_any_layout_gives_the_same_rows(tmp_path_factory, shape, chunks, dtype, form, transpose):
    directory, rows = tmp_path_factory.mktemp("layout"), np.random.default_rng(0).integers(1, 200, shape).astype(dtype)
    options = {
        "raw": {"compressors": None},
        "gzip": {"compressors": GzipCodec()},
        "crc": {"compressors": Crc32cCodec()},
        "blosc": {"compressors": BloscCodec()},
        "shards": {"shards": (3 * chunks[0], 2 * chunks[1])},
        "v2": {"zarr_format": 2},
        "v2 fortran": {"zarr_format": 2, "order": "F"},
    }.get(form, {})
    samples.write_zarr(directory / "x.zarr", rows.T if transpose else rows, chunks, **options)
    with pytest.MonkeyPatch.context() as patch, Session() as session:
        shrink_limits(patch, 200)
        reduce(
            Location.from_path(directory / "x.zarr"),
            Location.from_path(directory / "y.zarr"),
            Job(transpose=transpose),
            session,
        )
    assert_array_equal(open_store(directory / "y.zarr").vectors, rows)


@pytest.mark.parametrize(
    "layout", [{"chunks": (2000, 50)}, {"chunks": (2000, 4000)}, {"chunks": (50, 4000), "shards": (2000, 4000)}]
)
def test_awkward_layouts_are_not_loaded_whole(cli, monkeypatch, tmp_path, layout):
    rows = samples.vectors(2000, 4000)
    samples.write_zarr("warm.zarr", rows[:9])
    cli("reduce", "warm.zarr", "warmed.zarr", "--dims", 40)
    samples.write_zarr("x.zarr", rows, **layout)
    shrink_limits(monkeypatch, 2**18)
    tracemalloc.start()
    plan = cli("reduce", "x.zarr", "y.zarr", "--dims", 40, "--workers", 1, "--scratch", "scratch")["plan"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 4
    assert plan["tasks"] > 1 or layout == {"chunks": (2000, 4000)}  # One chunk is streamed by one task.
    assert not list(tmp_path.glob("scratch/*"))


def test_a_flipped_bit_in_a_streamed_chunk_is_caught(cli, monkeypatch):
    samples.write_zarr("x.zarr", samples.vectors(), (60, 96), compressors=Crc32cCodec())
    samples.flip_bit("x.zarr/c/0/0")
    shrink_limits(monkeypatch, 400)
    assert "damaged chunk" in cli.refuses("sparsity", "x.zarr")


def test_an_array_inside_a_group(cli):
    group = zarr.open_group("g.zarr")
    group["deep/features"], group["names"] = samples.vectors(), np.arange(60)
    assert cli("sparsity", "g.zarr")["width"] == 96
    group["other"] = samples.vectors(5, 7)
    assert "--key" in cli.refuses("sparsity", "g.zarr")
    assert cli("sparsity", "g.zarr", "--key", "other")["width"] == 7
