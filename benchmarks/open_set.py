"""Precision and recall on the other photos, with 8 examples each of 3 concepts.

python benchmarks/open_set.py VOC2007 FEATURES.zarr [SPLIT [CHOICES]], where `extract --features dinov2` made the store.
The examples come from `train`, and each shows one of the three concepts. The other photos of SPLIT (default: all) are
the unlabelled collection, and their tags are scored. Settings are chosen with SPLIT train.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from pcs_dask import Job, load_model, open_store, read_labels
from pcs_dask.commands.train import train
from pcs_dask.engine.session import Session
from pcs_dask.storage.location import Location

EXAMPLE_COUNT, CONCEPT_COUNT = 8, 3


def choose_examples(signs: np.ndarray, is_training: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    is_eligible = is_training & ((signs == -1).sum(axis=1) == CONCEPT_COUNT - 1)
    return np.array([rng.permutation(np.flatnonzero(is_eligible & (own == 1)))[:EXAMPLE_COUNT] for own in signs.T])


def predict_tags(directory: Path, examples: np.ndarray, concepts: list[str], exclusive: bool) -> np.ndarray:
    lines = [f"row-{row},{concept}" for concept, rows in zip(concepts, examples, strict=True) for row in rows]
    (directory / "labels.csv").write_text("\n".join(["id,label", *lines]))
    job = Job(
        labels=[str(directory / "labels.csv")], ids=str(directory / "ids.txt"), exclusive=exclusive, overwrite=True
    )
    with Session(job) as session:
        train(Location.from_path(directory / "vectors.npy"), Location.from_path(directory / "model"), job, session)
    tags = load_model(directory / "model").predict(directory / "vectors.npy")
    return np.array([[concept in row for concept in concepts] for row in tags])


def measure_tags(tagged: np.ndarray, signs: np.ndarray) -> list[float]:
    """Return precision and recall over all tags, and as means over the concepts. VOC's difficult pairs do not count."""
    hits, tag_counts, positives = (
        mask.sum(axis=0) for mask in (tagged & (signs == 1), tagged & (signs != 0), signs == 1)
    )
    pooled = [hits.sum() / max(tag_counts.sum(), 1), hits.sum() / positives.sum()]
    return [*pooled, np.mean(hits / np.maximum(tag_counts, 1)), np.mean(hits / positives)]


def main(directory: Path, voc: str, features: str, split: str = "all", choice_count: str = "10") -> None:
    store, labels = open_store(features), read_labels(voc)
    rows = np.flatnonzero([split in ("all", name) for name in store.splits])
    np.save(directory / "vectors.npy", store.vectors[rows].compute())
    (directory / "ids.txt").write_text("\n".join(f"row-{row}" for row in range(len(rows))))
    row_of = {name: row for row, name in enumerate(labels.ids)}
    all_signs, results = labels.values[[row_of[store.ids[row]] for row in rows]], {False: [], True: []}
    for seed in range(int(choice_count)):
        columns = (rng := np.random.default_rng(seed)).choice(len(labels.concepts), CONCEPT_COUNT, replace=False)
        concepts, signs = [labels.concepts[column] for column in columns], all_signs[:, columns]
        examples = choose_examples(signs, np.array(store.splits)[rows] == "train", rng)
        others = np.delete(np.arange(len(rows)), examples.ravel())
        for exclusive, scores in results.items():
            scores.append(measure_tags(predict_tags(directory, examples, concepts, exclusive)[others], signs[others]))
        print("{}: precision {:.2f}, recall {:.2f}".format(", ".join(concepts), *results[False][-1]), flush=True)
    for exclusive, scores in results.items():
        template = "{}: precision {:.3f}, recall {:.3f}; by concept {:.3f}, {:.3f}"
        print(template.format("--exclusive" if exclusive else "default", *np.mean(scores, axis=0)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), *sys.argv[1:])
