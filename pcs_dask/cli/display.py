"""Progress on stderr, and results on stdout."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pcs_dask.errors import ModelRejectedError
from pcs_dask.progress import Reporter
from pcs_dask.text import escape_controls, format_nonzero_items, format_value

LOG_INTERVAL_SECONDS = 10
DETAILS = {
    "plan",
    "stages",
    "by_concept",
    "skipped_ids",
    "exports",
    "rejected",
    "intervals",
    "map_interval",
    "too_few_labels",
    "method",
}
"""Only in JSON, or shown as part of another line."""


class Terminal(Reporter):
    """Bars on a terminal; in a log, a line now and then."""

    def note(self, text: str) -> None:
        print(escape_controls(text), file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self.note(f"warning: {text}")

    @contextmanager
    def bar(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        if not sys.stderr.isatty():
            yield self._make_logger(label, total)
            return
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            bar = progress.add_task(label, total=total)
            yield lambda rows: progress.advance(bar, rows)

    def _make_logger(self, label: str, total: int) -> Callable[[int], None]:
        done, last = 0, time.monotonic()

        def advance(rows: int) -> None:
            nonlocal done, last
            done += rows
            if time.monotonic() - last > LOG_INTERVAL_SECONDS:
                last = time.monotonic()
                self.note(f"{label}: {done:,} of {total:,}")

        return advance


def show(result: dict[str, Any], as_json: bool) -> None:
    print(json.dumps(result, allow_nan=False) if as_json else "\n".join(_format_lines(result, "")))


def _format_lines(result: dict[str, Any], indent: str) -> Iterator[str]:
    hidden = DETAILS if "rows" in result or "map" in result else set()
    shown = {name: value for name, value in result.items() if name not in hidden and value not in (None, [], {})}
    width = max(map(len, shown), default=0)
    for name in sorted(shown, key=lambda name: name == "map" and not indent):  # The headline comes last.
        if isinstance(value := shown[name], dict):
            if name == "changes":
                value = {part: text for part, items in value.items() if (text := format_nonzero_items(items))}
            yield escape_controls(f"{indent}{name}{'' if value else ': none'}")
            yield from _format_lines(value, f"{indent}  ")
        elif name in ("damaged", "repaired", "problems"):
            yield from (escape_controls(f"{indent}{name}: {item}") for item in value)
        else:
            text = format_value(value) + _format_uncertainty(name, result)
            yield escape_controls(f"{indent}{'mAP' if name == 'map' else name:{width}}  {text}")


def _format_uncertainty(name: str, result: dict[str, Any]) -> str:
    if not (interval := result.get("intervals", {}).get(name)):
        return ""
    text = "95% interval {:.2f} to {:.2f}".format(*interval)
    if name == "map":
        text += f"; {result['scored_rows']:,} rows, {result['method']}" + "; too few to tell" * result["too_few_labels"]
    return f"  ({text})"


def show_result(run_command: Callable[[], dict[str, Any]], as_json: bool) -> None:
    """A command whose candidate model was rejected has a result too."""
    try:
        show(run_command(), as_json)
    except ModelRejectedError as error:
        show(error.summary, as_json)
        raise
