"""Retraining in a thread, with a status that the page polls."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, cast

from pcs_dask.errors import InputError, ModelRejectedError, RunError
from pcs_dask.progress import Reporter
from pcs_dask.storage.records import Record

type Retrain = Callable[[bool, Reporter], Record]
"""Takes whether to accept any candidate model, and returns the run's summary."""

logger = logging.getLogger("pcs_dask")


@dataclass(frozen=True)
class RetrainingStatus:
    state: Literal["idle", "running", "done", "rejected", "failed"] = "idle"
    message: str = ""


class Retrainer(Reporter):
    def __init__(self, retrain: Retrain, refresh: Callable[[], object]) -> None:
        """`refresh` is called after the run, so that the next request need not scan the new tags."""
        self.status = RetrainingStatus()
        self._retrain, self._refresh, self._lock = retrain, refresh, threading.Lock()

    def start(self, accept_model: bool) -> RetrainingStatus:
        """A request during a run joins that run."""
        with self._lock:
            if self.status.state != "running":
                self.status = RetrainingStatus("running")
                threading.Thread(target=self._run, args=[accept_model], daemon=True).start()
            return self.status

    def note(self, text: str) -> None:
        self.status = replace(self.status, message=text)

    def _run(self, accept_model: bool) -> None:
        try:
            summary = self._retrain(accept_model, self)
            self._refresh()
            self.status = RetrainingStatus("done", _describe_summary(summary))
        except ModelRejectedError as error:
            problems = cast(Record, error.summary)["rejected"]["problems"]
            self.status = RetrainingStatus("rejected", f"The new model was rejected: {'; '.join(problems)}.")
        except Exception as error:  # Any type: otherwise the page would show a run that never ends.
            if not isinstance(error, InputError | RunError | OSError):
                logger.exception("retraining failed")
            self.status = RetrainingStatus("failed", f"Retraining failed: {error}")


def _describe_summary(summary: Record) -> str:
    if not summary["retrained"]:
        return f"The tags are up to date with generation {summary['generation']} of the model."
    share = summary["changes"]["tags"]["changed_share"]
    return f"Retrained as generation {summary['generation']}." + (
        f" About {share:.0%} of the tags changed." if share else ""
    )
