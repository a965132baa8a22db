"""`--concepts`: its accuracy on VOC 2007, and the time to add a concept to a large run.

python benchmarks/names.py VOC2007 FEATURES.zarr [SPLIT], where `extract --features siglip2` made the store. SPLIT is
val by default; settings are chosen with train.
python benchmarks/names.py ROWS times the whole command on random rows of SigLIP 2's format. A million take 5 GB.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from pcs_dask import Job, average_precision, load_model, open_store, read_labels
from pcs_dask.columns import strings
from pcs_dask.commands.train import train
from pcs_dask.engine.session import Session
from pcs_dask.fitted import IMAGES, FittedPipeline, FittedStep
from pcs_dask.kernels import codes
from pcs_dask.rows import Batch, EmbeddedRows, Rows
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Partition, Source
from pcs_dask.stages.factories import ProjectionFactory
from pcs_dask.stages.settings import Overwrite
from pcs_dask.stages.stores import StoreTarget, update_store
from pcs_dask.steps.features.networks.parameters import NetworkParameters
from pcs_dask.storage.location import Location

TIMED_NAMES = ["aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"]
WIDTH, BATCH_ROWS, PARTITION_ROWS = 256, 2000, 50_000


def measure_accuracy(directory: Path, voc: str, features: str, split: str = "val") -> None:
    """The model sees no label. VOC's difficult pairs do not count."""
    store, labels = open_store(features), read_labels(voc)
    rows, row_of = np.flatnonzero(np.array(store.splits) == split), {name: row for row, name in enumerate(labels.ids)}
    for names in (labels.concepts, ["cat", "bus", "sofa"], ["dog"]):
        (directory / "concepts.txt").write_text("\n".join(names))
        with Session(job := Job(concepts=str(directory / "concepts.txt"))) as session:
            train(Location.from_path(features), Location.from_path(directory / "model"), job, session)
        scores = load_model(directory / "model").decision_function(features)[rows]
        signs = labels.values[np.ix_([row_of[store.ids[row]] for row in rows], list(map(labels.concepts.index, names)))]
        hits, tag_count, positives = (
            ((scores >= 0) & (signs == 1)).sum(),
            (scores[signs != 0] >= 0).sum(),
            (signs == 1).sum(),
        )
        print(
            f"{', '.join(names) if len(names) < 20 else 'all 20 names'}: "
            f"mAP {np.mean(list(map(average_precision, signs.T, scores.T))):.4f}, precision {hits / tag_count:.3f}, "
            f"recall {hits / positives:.3f}, F1 {2 * hits / (tag_count + positives):.3f}",
            flush=True,
        )


class RandomReader:
    """Random vectors, with embeddings that repeat from batch to batch."""

    def __init__(self, parameters: NetworkParameters) -> None:
        rng, centre = np.random.default_rng(0), np.zeros(parameters.dims, np.float32)
        sections = (1, parameters.image_bits), (len(parameters.windows), parameters.window_bits)
        vectors = rng.normal(0, parameters.dims**-0.5, (BATCH_ROWS * sections[1][0], parameters.dims)).astype(
            np.float32
        )
        records = (
            codes.encode(vectors[: BATCH_ROWS * n], centre, bits, codes.STEP_IN_DEVIATIONS[bits])
            for n, bits in sections
        )
        self._embeddings = np.hstack([section.reshape(BATCH_ROWS, -1) for section in records])

    def read(self, positions: np.ndarray, *_details: np.ndarray) -> Iterator[Batch]:
        for batch in np.array_split(positions, -(-len(positions) // BATCH_ROWS)):
            values = np.random.default_rng(batch[0]).standard_normal((len(batch), WIDTH), np.float32)
            yield Batch(EmbeddedRows(values, self._embeddings[: len(batch)]), batch.astype(np.uint64) + 1)


def make_catalog(start: int) -> Catalog:
    positions = np.arange(start, start + PARTITION_ROWS)
    return Catalog.create(strings([f"{row:09d}.jpg" for row in positions]), positions.astype(np.uint64) + 1, positions)


def write_store(directory: Path, row_count: int) -> None:
    parameters = NetworkParameters.from_preset("siglip2")
    step = FittedStep(
        "network", WIDTH, asdict(parameters), {"embedding_centres": np.zeros((2, parameters.dims), np.float32)}
    )
    starts = range(0, row_count, PARTITION_ROWS)
    source = Source(
        location=Location.from_path(directory / "random"),
        partitions=[Partition(str(start), "1", PARTITION_ROWS, partial(make_catalog, start)) for start in starts],
        template=Rows.from_reader(RandomReader(parameters), WIDTH),
        pipeline=FittedPipeline(IMAGES, (step,)),
    )
    with Session(job := Job(bytes="128")) as session:
        store, factory = Location.from_path(directory / "store.zarr"), ProjectionFactory.from_job(job, source)
        update_store(StoreTarget(source, store, factory, job, Overwrite.NEVER, session))


def measure_speed(directory: Path, row_count: int) -> None:
    write_store(directory, row_count)
    paths = [directory / "store.zarr", directory / "out", "--dims", "none", "--concepts", directory / "concepts.txt"]
    for name, names in (("first run", TIMED_NAMES[:-1]), ("adding a tenth concept", TIMED_NAMES)):
        (directory / "concepts.txt").write_text("\n".join(names))
        start = time.perf_counter()
        summary = json.loads(subprocess.check_output([sys.executable, "-m", "pcs_dask", "run", *paths, "--json"]))
        stages = ", ".join(f"{stage} {record['seconds']:.1f}" for stage, record in summary["stages"].items())
        print(f"{name}: {summary['rows']:,} rows in {time.perf_counter() - start:.1f} s ({stages})", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        if sys.argv[1].isdecimal():
            measure_speed(Path(temporary), int(sys.argv[1]))
        else:
            measure_accuracy(Path(temporary), *sys.argv[1:])
