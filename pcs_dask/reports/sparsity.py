"""The sparsity curve and its differences: the paper's figures 1 and 2."""

import numpy as np

from pcs_dask.reports.charts import Chart, Series
from pcs_dask.reports.pages import Section
from pcs_dask.steps.statistics import Sparsity
from pcs_dask.storage.records import Record

POINTS = 300


def outline_sparsity(result: Sparsity) -> Record:
    """Keep a few hundred points, closer together towards the largest values, and the largest step between each two."""
    falling, width = result.curve[::-1], len(result.curve)
    requested = [*np.geomspace(1, width, POINTS), result.k, result.k + 1, result.k_paper, result.k_paper + 1]
    ranks = np.unique(np.rint(requested).clip(1, width)).astype(int)
    steps = np.maximum.reduceat(-np.diff(falling, append=falling[-1]), ranks - 1)
    numbers = {name: getattr(result, name) for name in ("rows", "k", "k_paper", "dims", "dims_paper", "reason")}
    return numbers | {"ranks": ranks.tolist(), "values": falling[ranks - 1].tolist(), "steps": steps.tolist()}


def make_sparsity_section(result: Record) -> Section:
    ranks = result["ranks"]
    marks = {f"k = {result['k']:,}": result["k"], f"the paper's k = {result['k_paper']:,}": result["k_paper"]}

    def chart(name: str, title: str, label: str, values: list[float]) -> Chart:
        series = [Series(label, ranks, values)]
        return Chart(name, title, "rank, from the largest value", label, series, log_y=True, marks=marks)

    size = "no reduction" if result["dims"] == ranks[-1] else f"{result['dims']:,} values"
    text = (
        f"Each row's {ranks[-1]:,} magnitudes, sorted and then averaged over {result['rows']:,} training rows. The "
        f"paper's k is at the largest difference, and would mean {result['dims_paper']:,} values. k is at the curve's "
        f"cliff or, without one, holds 80% of its energy; it suggests {size} ({result['reason']})."
    )
    charts = [
        chart("figure-1", "Sorted magnitudes (figure 1)", "mean magnitude", result["values"]),
        chart("figure-2", "First differences (figure 2)", "step to the next rank", result["steps"]),
    ]
    return Section("Sparsity", text, charts)
