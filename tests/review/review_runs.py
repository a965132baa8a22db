"""Small runs to review, and a client of the page's server that needs no socket."""

import csv
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from starlette.testclient import TestClient

import samples
from pcs_dask import Job
from pcs_dask.engine.session import Session
from pcs_dask.flows.retraining import repeat_run
from pcs_dask.review.web.app import create_app
from pcs_dask.review.web.retraining import Retrainer
from pcs_dask.review.web.service import ReviewService
from pcs_dask.storage.location import Location
from pcs_dask.storage.run_directory import RunDirectory
from processes import wait_until

ORIGIN, TOKEN = "http://127.0.0.1:8123", "test-token"
CONCEPTS = ["cat", "dog", "horse"]


def run_on_vectors(cli, *options, row_count=600, labelled_count=100, ids=None, concepts=CONCEPTS, flipped=()):
    """Make the run `out`, and return the truth by id. The first concept's label is wrong in the rows `flipped`."""
    rows, truth = samples.concepts(row_count, 24, len(concepts), noise=0.15 if flipped else 0.3)
    ids = ids or [f"row-{index:04d}" for index in range(row_count)]
    np.save("x.npy", rows)
    Path("ids.txt").write_text("\n".join(ids))
    labels = pd.DataFrame(truth, pd.Index(ids, name="id"), concepts)
    given = labels[:labelled_count].copy()
    given.iloc[list(flipped), 0] ^= 1
    given.to_csv("labels.csv")
    cli("run", "x.npy", "out", "--ids", "ids.txt", "--labels", "labels.csv", "--dims", "none", "--C", 1, *options)
    return labels


def read_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def read_answers(directory="out"):
    return {(row["id"], row["concept"]): int(row["value"]) for row in read_rows(f"{directory}/answers.csv")}


def read_tags(directory="out"):
    return pd.read_parquet(f"{directory}/tags").set_index("id").tags.map(list)


class PageClient(TestClient):
    def get_json(self, name, **parameters):
        response = self.get(f"api/{name}", params=parameters)
        assert response.status_code == 200, response.text
        return response.json()

    def get_tiles(self, concept, view="questions", **parameters):
        return self.get_json("grid", concept=concept, view=view, **parameters)["tiles"]

    def get_pages(self, count, *arguments, **parameters):
        return [tile for page in range(count) for tile in self.get_tiles(*arguments, page=page, **parameters)]

    def save_changes(self, changes, **options):
        response = self.post("api/answers", json={"changes": changes, **options})
        assert response.status_code == 200, response.text
        return response.json()["undo"]

    def answer_tiles(self, tiles, concept, value, are_questions=True):
        """`value` is an answer for all, or the concept's truth by id."""
        values = [value if isinstance(value, str | None) else ("no", "yes")[value[tile["id"]]] for tile in tiles]
        changes = [{"row": t["row"], "concept": concept, "value": v} for t, v in zip(tiles, values, strict=True)]
        return self.save_changes(changes, are_questions=are_questions)

    def retrain_model(self, **options):
        assert self.post("api/retraining", json=options).status_code == 200
        return wait_until(lambda: (status := self.get_json("retraining"))["state"] != "running" and status)


@contextmanager
def open_page(path="out", writes_report=False):
    """Like the `cli` fixture, retraining leaves out the report by default, since drawing it takes seconds."""
    no_report = patch("pcs_dask.flows.retraining.write_report", return_value={})
    directory = RunDirectory(Location.from_path(path))
    with Session() as session, nullcontext() if writes_report else no_report:
        service = ReviewService(directory, session)
        app = create_app(service, Retrainer(partial(repeat_run, directory, Job()), service.get_snapshot), TOKEN)
        yield PageClient(app, f"{ORIGIN}/{TOKEN}/", headers={"Origin": ORIGIN})
