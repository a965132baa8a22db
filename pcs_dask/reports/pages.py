"""Pages made of sections. Every value is escaped, and nothing is fetched from anywhere."""

import csv
import io
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pcs_dask.reports.charts import Chart
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record
from pcs_dask.text import escape_formula

REPORT, RESULTS, FIGURES = "report.html", "results.csv", "figures"


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    charts: Sequence[Chart] = ()
    table: Sequence[Record] = ()
    """Rows with the same keys."""


def render(template: str, **values: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"cell": _format_cell, "base64": lambda text: b64encode(text.encode()).decode()}
    return environment.get_template(template).render(values).encode(errors="backslashreplace")


def write_study(directory: Location, title: str, sections: Sequence[Section], results: Sequence[Record]) -> Record:
    """Write the page, each of its charts, and the numbers behind them."""
    charts = {f"{chart.name}.svg": chart for section in sections for chart in section.charts}
    for stale in set((directory / FIGURES).list_names()) - charts.keys():
        if stale.startswith(("figure-", "poster-")):
            (directory / FIGURES / stale).delete()
    for name, chart in charts.items():
        (directory / FIGURES / name).write(chart.svg.encode())
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(results[0])
    writer.writerows([escape_formula(v) if isinstance(v, str) else v for v in row.values()] for row in results)
    (directory / RESULTS).write(text.getvalue().encode())
    (directory / REPORT).write(render("page.html", title=title, sections=sections))
    return {"report": (directory / REPORT).url, "csv": (directory / RESULTS).url}


def _format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}" if abs(value) < 1 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)
