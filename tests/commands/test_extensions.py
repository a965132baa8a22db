"""Another package adds a step and a source, with the one class each that docs/development.md shows."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import samples
from pcs_dask import load_model, open_store

PAGE = Path(__file__).parents[2] / "docs/development.md"
ENTRY_POINTS = """
[pcs_dask.steps]
histogram = my_step:HistogramStep
[pcs_dask.sources]
sqlite = my_source:SqliteSource
"""


@pytest.fixture(autouse=True)
def installed_package(tmp_path, monkeypatch):
    (metadata := tmp_path / "site/my_package-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    for code, name in re.findall(r"```python\n(# (my_\w+\.py).*?)```", PAGE.read_text(), re.DOTALL):
        (metadata.parent / name).write_text(code)
    monkeypatch.syspath_prepend(metadata.parent)


def test_a_step_from_another_package(cli, photos):
    assert cli("run", photos, "out", "--features", "histogram", "--dims", "none")["dims"] == 256
    assert_allclose(open_store("out/features.zarr").vectors.sum(axis=1), 1, atol=1e-5)
    assert load_model("out/model").decision_function([samples.image("dots", 99)]).shape == (1, 3)


def test_a_source_from_another_package(cli):
    rows = samples.vectors(30, 8)
    for start, stop in ((0, 20), (20, 30)):
        with closing(sqlite3.connect("x.sqlite")) as database, database:
            database.execute("create table if not exists vectors (id text, vector blob)")
            database.executemany(
                "insert into vectors values (?, ?)", [(f"r{n}", rows[n].tobytes()) for n in range(start, stop)]
            )
        assert cli("reduce", "x.sqlite", "y.zarr")["computed_rows"] == stop - start
    assert open_store("y.zarr").ids == [f"r{row}" for row in range(30)]
    assert_array_equal(np.asarray(open_store("y.zarr").vectors), rows)
