"""From the trials of `compare` to the paper's figures 3 to 9, mAP against bytes, and a recommendation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import mean, median

from pcs_dask.experiments.grid import CODE_BITS, ZEROS, Grid
from pcs_dask.experiments.reducers import REDUCERS, Trial
from pcs_dask.reports.charts import Chart, Series
from pcs_dask.reports.pages import Section
from pcs_dask.storage.records import Record
from pcs_dask.text import format_size

DIMS = "reduced dimensions"


@dataclass(frozen=True)
class Point:
    """One setting over its seeds."""

    trial: Trial
    maps: list[float]
    validation_maps: list[float]
    """From folds of the training rows; empty for a setting that `reduce` does not offer."""
    seconds: float

    @property
    def map(self) -> float:
        return mean(self.maps)


@dataclass(frozen=True)
class TrialResults:
    grid: Grid
    by_trial: dict[Trial, Record]
    too_large: dict[Trial, int]
    """The bytes that each trial which did not fit would need."""

    @property
    def baseline(self) -> float:
        return float(self.by_trial[self.grid.get_unreduced_trial(self.grid.width)]["map"])

    def get_points(self, trials: list[Trial]) -> list[Point]:
        settings: dict[Trial, list[Record]] = {}
        for trial in filter(self.by_trial.__contains__, trials):
            settings.setdefault(replace(trial, seed=0), []).append(self.by_trial[trial])
        return [
            Point(
                trial,
                [result["map"] for result in results],
                [result["validation_map"] for result in results if "validation_map" in result],
                median(result["seconds"] or 0.0 for result in results),
            )
            for trial, results in settings.items()
        ]

    def recommend(self, max_loss: float) -> Record:
        """Return the smallest setting that loses at most `max_loss` on the training folds, with its test scores."""
        grid = self.grid
        points = self.get_points(
            [grid.get_unreduced_trial(grid.width), *grid.list_size_trials("pcs"), *grid.list_code_trials()]
        )
        losses = {point.trial: mean(points[0].validation_maps) - mean(point.validation_maps) for point in points}
        best = min(
            (point for point in points if losses[point.trial] <= max_loss),
            key=lambda point: (point.trial.row_bytes, losses[point.trial]),
        )
        trial = best.trial
        return {"options": trial.options, "dims": trial.dims, "bits": trial.bits, "bytes": trial.row_bytes} | {
            "validation_loss": losses[trial],
            "map": best.map,
            "worst_map": min(best.maps),
            "loss": self.baseline - best.map,
        }


def build_sections(results: TrialResults, max_loss: float) -> Iterator[Section]:
    builders = (_draw_blocks, _compare_with_cs, _compare_with_selection, _compare_with_pq, _compare_with_pca)
    yield from (section for section in (build(results) for build in builders) if section.charts)
    if results.too_large:
        yield _list_too_large(results)
    yield _draw_map_against_bytes(results, max_loss)


def format_recommendation(results: TrialResults, max_loss: float) -> str:
    best, whole = results.recommend(max_loss), 4 * results.grid.width
    if best["bytes"] == whole:
        return f"No setting is within {max_loss:g} of the unreduced mAP on folds of the training rows. Use --dims none."
    return (
        f"The smallest setting within {max_loss:g} of the unreduced mAP on folds of the training rows is "
        f"{best['options']}: {format_size(best['bytes'])} an image instead of {format_size(whole)}. On the test rows "
        f"its mean mAP is {best['map']:.3f}, and {best['worst_map']:.3f} at its worst seed, "
        f"against {results.baseline:.3f} unreduced."
    )


def _make_series(label: str, points: list[Point], x: str = "dims") -> list[Series]:
    """Return one series, or none if there are no points."""
    band = [min(point.maps) for point in points], [max(point.maps) for point in points]
    series = Series(label, [getattr(point.trial, x) for point in points], [point.map for point in points], band)
    return [series] if points else []


def _draw_blocks(results: TrialResults) -> Section:
    points, charts = results.get_points(results.grid.list_block_trials()), []
    if points:
        seconds = Series(
            "seconds to fit and reduce", [p.trial.blocks or 1 for p in points], [p.seconds for p in points]
        )
        title = f"PCS to {points[0].trial.dims:,} values (figure 3)"
        series, levels = _make_series("mAP", points, "blocks"), {"unreduced": results.baseline}
        charts.append(Chart("figure-3", title, "blocks", "mAP", series, levels=levels, right=seconds))
    return Section(
        "The number of blocks", "One block is plain CS. With as many blocks as values, D has one row.", charts
    )


def _compare_with_cs(results: TrialResults) -> Section:
    grid, charts = results.grid, []
    for name, width, where in (("figure-4", grid.width, "all"), ("figure-4-region", grid.region, "the first")):
        series = [
            s
            for m in ("pcs", "cs")
            for s in _make_series(REDUCERS[m].label, results.get_points(grid.list_size_trials(m, width)))
        ]
        if series and (whole := results.by_trial.get(grid.get_unreduced_trial(width))):
            title = f"From {where} {width:,} values (figure 4)"
            charts.append(Chart(name, title, DIMS, "mAP", series, levels={"unreduced": whole["map"]}))
    text = "CS needs the whole matrix in memory, so it also runs on an eighth of each vector: one region's worth."
    return Section("PCS and CS", text, charts)


def _compare_with_selection(results: TrialResults) -> Section:
    series = []
    for zeros in ZEROS:
        pairs = _pair_by_dims(
            *(results.get_points(results.grid.list_sparsity_trials(method, zeros)) for method in ("pcs", "rfs"))
        )
        gains = [100 * (ours.map / theirs.map - 1) for ours, theirs in pairs]
        series += [Series(f"{100 * zeros:g}% zeros", [ours.trial.dims for ours, _ in pairs], gains)] * bool(pairs)
    chart = Chart("figure-5", "PCS over random selection (figure 5)", DIMS, "gain in mAP, %", series)
    text = "The smallest values are set to zero first, by one threshold from the training rows. One seed."
    return Section("Random feature selection", text, [chart] * bool(series))


def _compare_with_pq(results: TrialResults) -> Section:
    text = (
        "faiss's quantiser is trained on the training rows. Both they and the test rows are compressed, and decoded "
        "for the SVMs. As in the paper, one of its dimensions is a sub-quantiser, which takes a byte where a PCS "
        "value takes four."
    )
    return Section("Product quantisation", text, _draw_comparison(results, "pq", 6))


def _compare_with_pca(results: TrialResults) -> Section:
    text = "At full width, fitted on the training rows. It has fewer components than there are such rows."
    return Section("PCA", text, _draw_comparison(results, "pca", 8))


def _draw_comparison(results: TrialResults, method: str, number: int) -> list[Chart]:
    ours, theirs = (results.get_points(results.grid.list_size_trials(name)) for name in ("pcs", method))
    if not (pairs := _pair_by_dims(ours, theirs)):
        return []
    label, dims = REDUCERS[method].label, [pcs_point.trial.dims for pcs_point, _ in pairs]
    both = _make_series("PCS", [point for point in ours if point.trial.dims >= dims[0]]) + _make_series(label, theirs)
    loss = Series("loss in mAP, %", dims, [100 * (1 - pcs_point.map / other.map) for pcs_point, other in pairs])
    speed = Series("speed-up", dims, [other.seconds / pcs_point.seconds for pcs_point, other in pairs])
    titles = f"PCS and {label} (figure {number})", f"PCS in place of {label} (figure {number + 1})"
    return [
        Chart(f"figure-{number}", titles[0], DIMS, "mAP", both, levels={"unreduced": results.baseline}),
        Chart(f"figure-{number + 1}", titles[1], DIMS, loss.label, [loss], right=speed),
    ]


def _pair_by_dims(ours: list[Point], theirs: list[Point]) -> list[tuple[Point, Point]]:
    return [(pcs_point, other) for pcs_point in ours for other in theirs if pcs_point.trial.dims == other.trial.dims]


def _list_too_large(results: TrialResults) -> Section:
    table = [
        {
            "method": _get_label(trial),
            "from": trial.width,
            "to": trial.dims,
            "blocks": trial.blocks,
            "needs": format_size(size),
        }
        for trial, size in results.too_large.items()
        if not trial.seed
    ]
    return Section("Too large for a worker", "These did not run. With a larger --memory they would.", table=table)


def _draw_map_against_bytes(results: TrialResults, max_loss: float) -> Section:
    grid = results.grid
    curves = [grid.list_size_trials("codes", bits=bits) for bits in CODE_BITS] + [
        grid.list_size_trials(m) for m in REDUCERS if m != "codes"
    ]
    curves_of_points = [points for points in map(results.get_points, curves) if points]
    # Sizes far below the smallest codes would squeeze the part of the chart that a choice is made in.
    smallest = min((point.trial.row_bytes for point in results.get_points(grid.list_code_trials())), default=0)
    series = [
        series
        for points in curves_of_points
        for series in _make_series(
            _get_label(points[0].trial), [p for p in points if p.trial.row_bytes >= smallest], "row_bytes"
        )
    ]
    levels = {"unreduced": results.baseline, f"{max_loss:g} below it": results.baseline - max_loss}
    chart = Chart("figure-bytes", "mAP against size", "bytes an image", "mAP", series, levels=levels)
    table = [
        {"method": _get_label(p.trial), "dimensions": p.trial.dims, "bytes": p.trial.row_bytes, "mAP": p.map}
        | {"lowest": min(p.maps), "highest": max(p.maps)}
        | {"mAP on training folds": mean(p.validation_maps) if p.validation_maps else None, "seconds": p.seconds}
        for p in sorted((p for points in curves_of_points for p in points), key=lambda p: (-p.trial.row_bytes, -p.map))
    ]
    text = (
        f"{format_recommendation(results, max_loss)} Bars span the seeds. Sizes leave out each method's fitted arrays."
    )
    return Section("How small you can go", text, [chart], table)


def _get_label(trial: Trial) -> str:
    return f"PCS, {trial.bits}-bit codes" if trial.method == "codes" else REDUCERS[trial.method].label
