"""Crashes, damage and rival writers give the right result or a clear error, never wrong numbers."""

import errno
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from numpy.testing import assert_allclose, assert_array_equal

import samples
from faults import Killed, fail_from
from pcs_dask import InputError, Job, open_store
from pcs_dask.commands.reduce import reduce
from pcs_dask.commands.verify import verify
from pcs_dask.engine.session import Session
from pcs_dask.errors import RunError
from pcs_dask.progress import Reporter
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import lock
from results import assert_published_rows_are_written, assert_same_results

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("night", ["first", "second", "overwrite"])
@pytest.mark.parametrize("stride", [13, pytest.param(1, marks=pytest.mark.long)])
def test_failing_at_every_write_ends_in_the_same_result(cli, monkeypatch, night, stride):
    rows, labels = samples.concepts(30, 1100, count=2)
    array = samples.write_zarr("x.zarr", rows[:20], chunks=(8, 1100))
    command = ["run", "x.zarr", "out", "--labels", samples.write_labels("labels.csv", labels), "--dims", 1024, "--C", 1]
    command += ["--test", "test"]
    Path("start").mkdir()
    if night != "first":
        cli(*command)
        shutil.copytree("out", "start", dirs_exist_ok=True)
        array.append(rows[20:])
        array[2] = rows[3]
    command += ["--seed", 1, "--overwrite"] * (night == "overwrite")
    cli(*command)
    shutil.move("out", "expected")
    for nth in itertools.count(step=stride):
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("start", "out")
        with monkeypatch.context() as patch:
            fail_from(patch, nth, Killed)
            try:
                cli(*command)
                break
            except Killed:
                pass
        assert_published_rows_are_written("out/reduced.zarr")
        cli(*command)
        assert_same_results("out", "expected")
    assert nth > 40


def test_a_full_disk_is_a_clear_error_and_the_rerun_does_only_the_rest(cli, monkeypatch):
    samples.write_zarr("x.zarr", samples.vectors(160, 2000))
    cli("reduce", "x.zarr", "whole.zarr", "--dims", 1000)
    with monkeypatch.context() as patch:
        fail_from(patch, 24, OSError(errno.ENOSPC, "No space left on device"))
        assert "No space left" in cli.refuses("reduce", "x.zarr", "y.zarr", "--dims", 1000, status=1)
    assert "--dims 1000, not 999" in cli.refuses("reduce", "x.zarr", "y.zarr", "--dims", 999)
    done = len(list(Path("y.zarr/_store/commits/0").iterdir())) * zarr.open_array("whole.zarr/vectors").chunks[0]
    assert 0 < done == 160 - cli("reduce", "x.zarr", "y.zarr", "--dims", 1000)["computed_rows"]
    assert_array_equal(open_store("y.zarr").vectors, open_store("whole.zarr").vectors)


def test_a_second_writer_is_turned_away(cli):
    samples.write_zarr("x.zarr", samples.vectors())
    for kind, command in (("store", "reduce"), ("run", "run")):
        with lock(Location.from_path(kind), kind, Reporter()):
            assert "another run is writing" in cli.refuses(command, "x.zarr", kind, status=1)
        assert cli(command, "x.zarr", kind)["rows"] == 60


def test_a_task_of_an_earlier_writer_may_not_write(tmp_path):
    with lock(Location.from_path(tmp_path), "store", Reporter()) as old:
        old.check()
    with lock(Location.from_path(tmp_path), "store", Reporter()), pytest.raises(RunError, match="no longer holds"):
        old.check()


@pytest.fixture
def finished(cli):
    rows, labels = samples.concepts(40, 1100)
    samples.write_zarr("x.zarr", rows)
    cli("run", "x.zarr", "out", "--labels", samples.write_labels("labels.csv", labels), "--dims", 1024)
    shutil.copytree("out", "expected")


@pytest.mark.parametrize("harm", ["flip", "delete"])
def test_damage_to_any_file_is_found(cli, finished, harm):
    optional = {"lock"} | ({"success.json", "job.json"} if harm == "delete" else set())
    files = [path for path in Path("out").rglob("*") if path.is_file() and path.name not in optional]
    assert len(files) > 40
    missed = []
    for path in files:
        original = path.read_bytes()
        samples.flip_bit(path) if harm == "flip" else path.unlink()
        with Session() as session:
            missed += [path] * verify(Location.from_path("out"), session)["ok"]
        path.write_bytes(original)
    assert not missed
    assert cli("verify", "out")["ok"]


@pytest.mark.parametrize("harm", ["flip", "delete"])
@pytest.mark.parametrize("key", ["reduced.zarr/vectors/c/1/0", "reduced.zarr/id/c/0", "tags/part-00000000.parquet"])
def test_damage_is_named_and_redone(cli, finished, key, harm):
    samples.flip_bit(f"out/{key}") if harm == "flip" else Path(f"out/{key}").unlink()
    if "vectors" in key:
        assert "c/1/0" in cli.refuses("predict", "out/model", "out/reduced.zarr")
        with pytest.raises(InputError, match="c/1/0"):
            open_store("out/reduced.zarr").vectors.compute()
    assert key in cli.refuses("verify", "out")
    assert key in cli("verify", "out", "--repair")["repaired"][0]
    assert cli("verify", "out")["ok"]
    assert_same_results("out", "expected")


def test_an_update_does_not_seal_damage_into_its_chunk(cli):
    array = samples.write_zarr("x.zarr", samples.vectors(20), chunks=(4, 96))
    cli("reduce", "x.zarr", "y.zarr")
    samples.flip_bit("y.zarr/vectors/c/0/0", at=0.01)
    array.append(samples.vectors(4, seed=1))
    cli("reduce", "x.zarr", "y.zarr")
    assert_array_equal(open_store("y.zarr").vectors, array[:])


def test_verify_recomputes_rows_from_the_source(cli, monkeypatch):
    samples.write_zarr("x.zarr", samples.vectors())
    with monkeypatch.context() as patch:
        patch.setattr("pcs_dask.steps.projections.pcs.PcsStep.transform", lambda step, rows: rows[:, :10].copy())
        cli("reduce", "x.zarr", "y.zarr", "--dims", 10)
    assert "not what its source gives" in cli.refuses("verify", "y.zarr")
    cli("verify", "y.zarr", "--repair")
    assert cli("verify", "y.zarr")["ok"]


def test_repairing_a_store_reaches_what_was_made_from_it(cli, monkeypatch):
    samples.write_zarr("x.zarr", samples.vectors())
    with monkeypatch.context() as patch:
        patch.setattr("pcs_dask.steps.projections.pcs.PcsStep.transform", lambda step, rows: rows[:, :10].copy())
        cli("reduce", "x.zarr", "y.zarr", "--dims", 10)
    cli("reduce", "y.zarr", "z.zarr", "--dims", "none")
    cli("verify", "y.zarr", "--repair")
    cli("reduce", "y.zarr", "z.zarr")
    assert_array_equal(open_store("z.zarr").vectors, open_store("y.zarr").vectors)


@pytest.mark.parametrize("part", ["reduced.zarr", "model"])
def test_a_newer_format_is_refused_by_name(cli, finished, part):
    root = json.loads((path := Path(f"out/{part}/zarr.json")).read_text())
    root["attributes"]["pcs_dask"]["format"] = 99
    path.write_text(json.dumps(root))
    assert "format version 99" in cli.refuses("status", f"out/{part}")
    assert "format version 99" in cli.refuses("run", "x.zarr", "out", "--overwrite")


class Nights(RuleBasedStateMachine):
    """A growing array and its store, against a NumPy model."""

    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.rng = np.random.default_rng(0)
        self.data = samples.vectors(11, 2048)
        self.array = samples.write_zarr(self.directory / "x.zarr", self.data, chunks=(5, 2048))
        self.store = Location.from_path(self.directory / "y.zarr")
        self.settled = False
        self.rerun()

    def teardown(self):
        shutil.rmtree(self.directory)

    def update(self):
        with Session() as session:
            reduce(Location.from_path(self.directory / "x.zarr"), self.store, Job(dims=1024, blocks=32), session)

    @rule(count=st.integers(1, 12))
    def append(self, count):
        rows = self.rng.normal(size=(count, 2048)).astype(np.float32)
        self.array.append(rows)
        self.data, self.settled = np.vstack([self.data, rows]), False

    @rule(row=st.integers(0, 100), back=st.booleans())
    def change(self, row, back):
        row %= len(self.data)
        self.data[row] = self.array[row] = samples.vectors(11, 2048)[row % 11] if back else self.rng.normal(size=2048)
        self.settled = False

    @rule(nth=st.integers(0, 20))
    def kill(self, nth):
        with pytest.MonkeyPatch.context() as patch:
            fail_from(patch, nth, Killed)
            try:
                self.update()
            except Killed:
                self.settled = False

    @rule()
    def rerun(self):
        self.update()
        group = zarr.open_group(self.store.url, mode="r")
        blocks = self.data[:, group["steps/0/order"][:]].reshape(len(self.data), 64, 32)
        expected = np.einsum("rq,nqb->nbr", group["steps/0/matrix"][:], blocks).reshape(len(self.data), -1)
        assert_allclose(group["vectors"][:], expected, atol=1e-4)
        self.settled = True

    @precondition(lambda self: self.settled)
    @rule()
    def verify(self):
        with Session() as session:
            assert verify(self.store, session)["ok"]

    @invariant()
    def no_published_row_is_unwritten(self):
        assert_published_rows_are_written(self.store.url)


TestNights = Nights.TestCase
TestNights.settings = settings(max_examples=15, stateful_step_count=15)
