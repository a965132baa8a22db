"""What review questions gain on VOC 2007, and the page's latency on a million rows.

python benchmarks/review.py answers STORE VOC2007 [SPLIT]   STORE has SigLIP 2 features of VOC2007. SPLIT is scored.
python benchmarks/review.py latency
"""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import pandas as pd
import psutil

from pcs_dask import Job
from pcs_dask.commands.run.start import start_run
from pcs_dask.engine.session import Session
from pcs_dask.flows.launch import run_without_prefect
from pcs_dask.progress import SilentReporter
from pcs_dask.review.queues import import_answers, write_queue
from pcs_dask.storage.location import Location

ROUND_COUNT, ROUND_ANSWERS, RANDOM_SEEDS = 4, 50, range(5)
ROW_COUNT, WIDTH, CONCEPT_COUNT, LABELLED_COUNT, BLOCK_ROWS = 10**6, 128, 20, 2000, 10**5


def update_run(source: Path, directory: str, **options: object) -> None:
    job, locations = Job(**options), map(Location.from_path, (source, directory))
    with Session(job, SilentReporter()) as session, start_run(*locations, job, session) as inputs:
        run_without_prefect(inputs)


def read_truth(voc: Path, split: str) -> pd.Series:
    """By id and concept: 1, -1, or 0 for a difficult object, which is a yes as an answer and is not scored."""
    columns = {
        path.name.split("_")[0]: pd.read_csv(path, sep=r"\s+", header=None, dtype={0: str})
        for path in sorted(voc.glob(f"ImageSets/Main/*_{split}.txt"))
    }
    return pd.DataFrame({name: table.set_index(0)[1] for name, table in columns.items()}).stack()


def read_tagged_pairs(directory: str) -> set[tuple[str, str]]:
    table = pd.read_parquet(f"{directory}/tags", columns=["id", "tags"])
    return {(name, concept) for name, tags in zip(table.id, table.tags, strict=True) for concept in tags}


def compute_f1(tagged: set, truth: pd.Series, excluded: set) -> float:
    truth = truth[(truth != 0) & ~truth.index.isin(excluded)]
    is_tagged, is_positive = truth.index.isin(tagged), truth.to_numpy() == 1
    return 2 * (is_tagged & is_positive).sum() / (is_tagged.sum() + is_positive.sum())


def answer_pairs(store: Path, directory: str, pairs: list[tuple[str, str]], truth: pd.Series) -> set:
    """Import truthful answers, retrain, and return the tagged pairs."""
    values = (truth[pairs] >= 0).astype(int)
    values.rename_axis(["id", "concept"]).rename("value").to_csv("filled.csv")
    with Session(reporter=SilentReporter()) as session:
        import_answers(Location.from_path(directory), Location.from_path("filled.csv"), Job(), session)
    update_run(store, directory)
    tagged = read_tagged_pairs(directory)
    assert all((pair in tagged) == value for pair, value in values.items())
    return tagged


def simulate_rounds(store: Path, directory: str, truth: pd.Series, scored: pd.Series) -> tuple[set, set]:
    """Return the tagged pairs after the last round, and the pairs that were asked about."""
    asked = set()
    for _ in range(ROUND_COUNT):
        with Session(reporter=SilentReporter()) as session:
            paths = map(Location.from_path, (directory, "queue.csv"))
            write_queue(*paths, Job(overwrite=True), session, ROUND_ANSWERS)
        pairs = pd.read_csv("queue.csv", dtype=str, index_col=["id", "concept"]).index.tolist()
        assert asked.isdisjoint(pairs)
        asked.update(pairs)
        tagged = answer_pairs(store, directory, pairs, truth)
        print(f"{len(asked)} answers: F1 {compute_f1(tagged, scored, asked):.3f}", flush=True)
    return tagged, asked


def compare_with_random_questions(store: Path, voc: Path, split: str) -> None:
    truth, scored = pd.concat([read_truth(voc, "train"), read_truth(voc, "val")]), read_truth(voc, split)
    Path("concepts.txt").write_text("\n".join(truth.index.unique(1)))
    update_run(store, "names", concepts="concepts.txt", labels=["none"], dims="none")
    truth = truth[truth.index.isin(pd.read_parquet("names/tags").id, level=0)]
    print(f"names alone: F1 {compute_f1(before := read_tagged_pairs('names'), scored, set()):.3f}", flush=True)
    tagged, asked = simulate_rounds(store, shutil.copytree("names", "reviewed"), truth, scored)
    print(f"names alone, without the pairs that were asked about: F1 {compute_f1(before, scored, asked):.3f}")
    scores = []
    for seed in RANDOM_SEEDS:
        pairs = truth.sample(2 * len(asked), random_state=seed).index.tolist()
        rival, neither = answer_pairs(store, shutil.copytree("names", f"random-{seed}"), pairs, truth), asked | {*pairs}
        scores.append([compute_f1(rival, scored, {*pairs}), *(compute_f1(t, scored, neither) for t in (rival, tagged))])
    own, theirs, ours = np.mean(scores, axis=0)
    print(f"{2 * len(asked)} random answers: F1 {own:.3f} (best seed {max(scores)[0]:.3f})")
    print(f"on the pairs that neither asked about: review {ours:.3f}, random {theirs:.3f}")


def make_large_run() -> np.ndarray:
    rng = np.random.default_rng(0)
    truth, directions = rng.random((ROW_COUNT, CONCEPT_COUNT)) < 0.07, rng.normal(0, 0.4, (CONCEPT_COUNT, WIDTH))
    rows = np.lib.format.open_memmap("x.npy", "w+", np.float32, (ROW_COUNT, WIDTH))
    for block in (slice(start, start + BLOCK_ROWS) for start in range(0, ROW_COUNT, BLOCK_ROWS)):
        rows[block] = truth[block] @ directions + rng.standard_normal((BLOCK_ROWS, WIDTH), np.float32)
    rows.flush()
    pd.DataFrame(truth[:LABELLED_COUNT].astype(int)).add_prefix("c").rename_axis("id").to_csv("labels.csv")
    update_run(Path("x.npy"), "out", labels=["labels.csv"], bytes=128, C=1.0)
    return truth


def measure_latency(truth: np.ndarray) -> None:
    """A grid takes the page two requests: the summary, and the questions."""
    start, seconds = time.perf_counter(), dict[str, list[float]]()

    def load_grid(label: str, **parameters: object) -> list[dict]:
        start = time.perf_counter()
        client.get("api/summary").raise_for_status()
        tiles = client.get("api/grid", params=parameters).raise_for_status().json()["tiles"]
        seconds.setdefault(label, []).append(time.perf_counter() - start)
        return tiles

    with subprocess.Popen([sys.executable, "-m", "pcs_dask", "review", "out"], stdout=subprocess.PIPE) as server:
        try:
            client = httpx.Client(
                base_url=(url := server.stdout.readline().decode().strip()), trust_env=False, timeout=60
            )
            client.headers["Origin"], process = url.rsplit("/", 2)[0], psutil.Process(server.pid)
            print(f"start: {time.perf_counter() - start:.1f} s, {sum(process.cpu_times()[:2]):.1f} CPU s")
            for column, concept in enumerate(f"c{column}" for column in range(5)):
                for label in ["first grid of a concept", *["next grid"] * 5]:
                    for tile in load_grid(label, concept=concept, view="questions"):
                        value, start = "yes" if truth[int(tile["id"]), column] else "no", time.perf_counter()
                        change = {"row": tile["row"], "concept": concept, "value": value}
                        client.post("api/answers", json={"changes": [change], "are_questions": True}).raise_for_status()
                        seconds.setdefault("saving an answer", []).append(time.perf_counter() - start)
                load_grid("first page of tagged rows", concept=concept, view="tagged")
                load_grid("similar rows", concept=concept, view="similar", row=tile["row"])
            print(f"server memory: {process.memory_info().rss / 1e6:.0f} MB")
        finally:
            server.terminate()
    for label, values in seconds.items():
        print(f"{label}: median {median(values):.3f} s, maximum {max(values):.3f} s")


if __name__ == "__main__":
    paths = [Path(path).absolute() for path in sys.argv[2:4]]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if sys.argv[1] == "answers":
            compare_with_random_questions(*paths, split=[*sys.argv[4:], "val"][0])
        else:
            measure_latency(make_large_run())
