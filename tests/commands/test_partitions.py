"""Outputs of many partitions: the same results, few files, and work in proportion to what changed."""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_array_equal

import samples
from collection import Collection, read_tags
from pcs_dask import open_store


@pytest.fixture(params=["inline", "files"])
def small_partitions(monkeypatch, request):
    monkeypatch.setattr("pcs_dask.engine.update.operation.MIN_CHUNK_BYTES", 2**9)
    monkeypatch.setattr("pcs_dask.engine.update.operation.PARTITION_ROWS", 64)
    if request.param == "files":
        monkeypatch.setattr("pcs_dask.engine.update.plan.MAX_BROADCAST_ROWS", 10)
        monkeypatch.setattr("pcs_dask.engine.shuffle.BUCKET_ROWS", 100)
        monkeypatch.setattr("pcs_dask.engine.shuffle.INLINE_BYTES", 10)


def write_part(name, ids, rows):
    Path("parts").mkdir(exist_ok=True)
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
    pq.write_table(pa.table({"id": list(ids), "vector": vectors}), f"parts/{name}.parquet")


def test_parts_that_arrive_change_move_and_leave(cli, small_partitions):
    rows, ids = samples.vectors(520, 8), np.array([f"row{number:04d}" for number in range(520)])
    for part in range(5):
        write_part(part, ids[100 * part : 100 * part + 100], rows[100 * part : 100 * part + 100])
    cli("reduce", "parts", "y.zarr")
    before = samples.snapshot("y.zarr")
    write_part(5, ids[500:], rows[500:])
    assert cli("reduce", "parts", "y.zarr")["computed_rows"] == 20
    rewritten = [
        path for path, identity in samples.snapshot("y.zarr").items() if before.get(path, identity) != identity
    ]
    assert sum("index" in path.parts for path in rewritten) == 1

    rows[105] = 1
    ids[110:120] = [f"new{number}" for number in range(10)]
    write_part(1, ids[100:150], rows[100:150])
    write_part("late", ids[150:190], rows[150:190])
    result = cli("reduce", "parts", "y.zarr")
    assert [result[f"{name}_rows"] for name in ("new", "changed", "renamed", "removed", "computed")] == [
        0,
        1,
        10,
        10,
        1,
    ]
    kept, store = np.r_[:190, 200:520], open_store("y.zarr")
    assert store.ids == ids[kept].tolist()
    assert_array_equal(store.vectors, rows[kept])
    assert zarr.open_array("y.zarr/id")[:].tolist() == ids.tolist()
    assert cli("verify", "y.zarr")["ok"]

    write_part("copy", ids[3:4], rows[3:4])
    assert "'row0003' more than once" in cli.refuses("reduce", "parts", "y.zarr")


def test_partitions_do_not_change_a_runs_result(cli, small_partitions, monkeypatch):
    collection = Collection()
    collection.run(cli)
    collection.add_rows(70)
    partitioned, tags = collection.run(cli), read_tags()
    assert len(list(Path("out/reduced.zarr/_store/index").iterdir())) > 5
    Path("out").rename("partitioned")
    monkeypatch.setattr("pcs_dask.engine.update.operation.PARTITION_ROWS", 2**16)
    collection = Collection()
    collection.run(cli)
    collection.add_rows(70)
    assert (collection.run(cli)["map"], read_tags()) == (partitioned["map"], tags)


def test_pandas_duckdb_and_polars_read_the_tags_as_they_are(cli):
    Collection().run(cli)
    expected = pd.read_parquet("out/tags").id.tolist()
    assert len(expected) == 300
    assert [row[0] for row in duckdb.sql("select id from read_parquet('out/tags')").fetchall()] == expected
    assert polars.read_parquet("out/tags")["id"].to_list() == expected


@pytest.mark.long
def test_chunks_are_sized_in_bytes_also_after_a_small_first_run(cli):
    for number in range(5000):
        (path := Path(f"photos/{number // 500}/{number}.pgm")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"P5 24 24 255 " + np.random.default_rng(number).bytes(576))
        if number in (9, 4999):
            result = cli(
                "run", "photos", "out", "--features", "pixels", "--size", "24x24", "--bytes", 256, "--no-keep-features"
            )
    assert result["rows"] == 5000
    assert sum(path.is_file() for path in Path("out").rglob("*")) < 100


def test_the_row_limit_counts_all_parts(cli):
    Path("parts").mkdir()
    for part in range(2):
        np.lib.format.open_memmap(f"parts/{part}.npy", "w+", np.uint8, (2**30 + 1, 2))
    assert "2,147,483,650 rows" in cli.refuses("reduce", "parts", "y.zarr")
