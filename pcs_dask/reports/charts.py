"""Line charts, described as data and drawn as SVG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#7f3c8d",
    "#8c6d31",
    "#999933",
    "#444",
    "#e0007a",
)
MARKERS = "os^vDP*Xph>"
MOST_MARKERS = 30
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pcs-dask", "text.parse_math": False, "font.size": 10}


@dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None
    """The lowest and highest y over the seeds."""


@dataclass(frozen=True)
class Chart:
    name: str
    """Its file's name, where it gets one."""
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log_x: bool = True
    log_y: bool = False
    levels: dict[str, float] = field(default_factory=dict)
    """Horizontal lines, by label."""
    marks: dict[str, float] = field(default_factory=dict)
    """Vertical lines."""
    right: Series | None = None
    """A series on a logarithmic axis of its own."""

    @cached_property
    def svg(self) -> str:
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            figure = Figure((7, 4.4 + 0.15 * len(self.series)), layout="constrained")
            axes = figure.add_subplot(title=self.title, xlabel=self.x_label, ylabel=self.y_label)
            self._draw(axes)
            figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
            figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type")))
        return text.getvalue()

    def _draw(self, axes: Any) -> None:
        for number, series in enumerate(self.series):
            _plot(axes, series, number, "-")
        for lines, draw, colour in ((self.levels, axes.axhline, "#333"), (self.marks, axes.axvline, COLOURS[1])):
            for number, (label, value) in enumerate(lines.items()):
                draw(value, label=label, color=colour, linestyle=("--", ":", "-.")[number % 3], linewidth=1.2)
        if self.log_x:
            _make_logarithmic(axes.set_xscale, axes.xaxis)
        if self.log_y and any(max(series.y) > 0 for series in self.series):
            _make_logarithmic(axes.set_yscale, axes.yaxis)
        if self.right:
            twin = axes.twinx()
            twin.set_ylabel(self.right.label)
            _plot(twin, self.right, len(self.series), "--")
            _make_logarithmic(twin.set_yscale, twin.yaxis)
        axes.grid(color="#e6e6e6")


def _plot(axes: Any, series: Series, number: int, line: str) -> None:
    colour, marker = COLOURS[number % len(COLOURS)], MARKERS[number % len(MARKERS)] * (len(series.x) <= MOST_MARKERS)
    axes.plot(series.x, series.y, marker + line, label=series.label, color=colour, markersize=4.5, linewidth=1.4)
    if series.band:
        axes.vlines(series.x, *series.band, color=colour, linewidth=4, alpha=0.3)


def _make_logarithmic(set_scale: Any, axis: Any) -> None:
    set_scale("log", nonpositive="mask")
    plain = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")
    axis.set_major_formatter(plain)
    decades = np.ptp(np.log10(axis.get_view_interval()))
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if 0.6 < decades < 2.3 else (1,)))
    axis.set_minor_formatter(plain if decades <= 0.6 else NullFormatter())
