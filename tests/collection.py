"""A collection of named vectors with a label table, which a test changes from night to night."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import samples

CONCEPTS = ["bird", "cat", "dog", "horse"]


class Collection:
    def __init__(self, row_count=300, labelled_count=200, seed=0, noise=0.2, single_label=False):
        self.rng, self.noise, self.single_label = np.random.default_rng(seed), noise, single_label
        self.directions = np.linalg.qr(self.rng.standard_normal((24, 24)))[0]
        self.vectors, self.truth = pd.DataFrame(), pd.DataFrame()
        self.add_rows(row_count)
        self.labels = self.truth.iloc[:labelled_count][CONCEPTS].copy()

    def add_rows(self, count):
        """Besides CONCEPTS, the rows show the concepts `extra0` and on."""
        ids = [f"img{len(self.truth) + row:06d}" for row in range(count)]
        truth = (self.rng.random((count, 16)) < 0.3).astype(int)
        if self.single_label:
            truth = np.eye(16, dtype=int)[self.rng.integers(len(CONCEPTS), size=count)]
        values = truth @ self.directions[:16] + self.noise * self.rng.standard_normal((count, 24))
        names = [*CONCEPTS, *(f"extra{number}" for number in range(12))]
        self.truth = pd.concat([self.truth, pd.DataFrame(truth, ids, names)])
        self.vectors = pd.concat([self.vectors, pd.DataFrame(values.astype(np.float32), ids)])
        return ids

    def write(self, directory="."):
        values = pa.FixedSizeListArray.from_arrays(self.vectors.to_numpy(np.float32).ravel(), 24)
        table, path = pa.table({"id": list(self.vectors.index), "vector": values}), Path(directory, "x.parquet")
        if not (path.exists() and pq.read_table(path)["id"].equals(table["id"])):
            pq.write_table(table, path)
        self.labels.to_csv(Path(directory, "labels.csv"), index_label="id")

    def run(self, cli, *options, status=0):
        self.write()
        first_options = [] if Path("out").exists() else ["--labels", "labels.csv"]
        return cli("run", "x.parquet", "out", *first_options, *options, status=status)


def read_tags(directory="out"):
    return {name: list(tags) for name, tags in pd.read_parquet(f"{directory}/tags")[["id", "tags"]].to_numpy()}


def write_vectors_with_labels(row_count=120):
    rows, labels = samples.concepts(row_count)
    np.save("x.npy", rows)
    return rows, labels, ("--labels", samples.write_labels("labels.csv", labels))
