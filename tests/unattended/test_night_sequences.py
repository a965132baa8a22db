"""Any sequence of nights leaves tags that follow from the current model and the accepted labels."""

import os
import shutil
import tempfile
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from conftest import launch_without_prefect
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from collection import CONCEPTS, Collection, read_tags
from faults import Killed, fail_from
from pcs_dask import load_model
from pcs_dask.cli.main import run_command


class RunNights(RuleBasedStateMachine):
    """The label file keeps each row's first id, and `labels_of` has what each generation stands for."""

    def __init__(self):
        super().__init__()
        self.patch, self.directory = pytest.MonkeyPatch(), tempfile.mkdtemp()
        self.patch.chdir(self.directory)
        self.patch.setattr("pcs_dask.flows.launch._launch", launch_without_prefect)
        self.patch.setattr(os, "fsync", lambda descriptor: None)
        self.collection, self.names = Collection(200, 160), {}
        self.labels_of, self.is_held = {}, False
        self.run_night("--labels", "labels.csv", "--C", "1")

    def teardown(self):
        self.patch.undo()
        shutil.rmtree(self.directory)

    def run_night(self, *options, status=0):
        self.collection.write()
        assert run_command(["run", "x.parquet", "out", *options]) == status
        if not (status or self.is_held):
            self.labels_of[load_model("out/model").generation] = self.collection.labels.copy()
        self.assert_tags_are_current()

    def assert_tags_are_current(self):
        model, table, tags = load_model("out/model"), pd.read_parquet("out/tags"), read_tags()
        vectors = self.collection.vectors
        assert (sorted(table.id), set(table.generation)) == (sorted(vectors.index), {model.generation})
        np.testing.assert_allclose(
            table[CONCEPTS], model.decision_function(vectors.loc[table.id].to_numpy()), atol=1e-4
        )
        for name, row in zip((labels := self.labels_of[model.generation]).index, labels.to_numpy(), strict=True):
            assert set(tags[self.names.get(name, name)]) == set(np.compress(row, CONCEPTS))
        assert run_command(["verify", "out"]) == 0

    def kill_night(self, nth):
        self.collection.write()
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            fail_from(patch, nth, Killed)
            run_command(["run", "x.parquet", "out"])

    @rule(count=st.integers(1, 9), nth=st.integers(0, 40))
    def grow(self, count, nth):
        self.collection.add_rows(count)
        self.kill_night(nth)
        self.run_night()

    @rule(start=st.integers(0, 150), nth=st.integers(0, 40))
    def rename(self, start, nth):
        renames = {}
        for name in self.collection.truth.index[start : start + 40]:
            renames[self.names.get(name, name)] = self.names[name] = (
                f"r{len(self.labels_of)}-{self.names.get(name, name)}"
            )
        self.collection.vectors = self.collection.vectors.rename(index=renames)
        self.kill_night(nth)
        self.run_night()

    @rule(nth=st.integers(0, 60))
    def relabel(self, nth):
        self.collection.labels.iloc[self.collection.rng.integers(160, size=2), 1] ^= 1
        self.is_held = False
        self.kill_night(nth)
        self.run_night()

    @rule()
    def reject(self):
        good = self.collection.labels
        self.collection.labels = good.rename(columns={"cat": "dog", "dog": "cat"})
        self.run_night(status=1)
        self.collection.labels = good

    @precondition(lambda self: not self.is_held and len(self.labels_of) > 1)
    @rule()
    def roll_back(self):
        assert run_command(["rollback", "out"]) == 0
        self.is_held, generation = True, load_model("out/model").generation
        assert generation < max(self.labels_of)
        self.assert_tags_are_current()
        self.run_night()
        assert load_model("out/model").generation == generation


TestRunNights = RunNights.TestCase
TestRunNights.settings = settings(max_examples=2, stateful_step_count=8, phases=[Phase.generate])
