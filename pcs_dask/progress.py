"""How the lower layers tell a user what is going on, without knowing about terminals or Prefect."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("pcs_dask")


class Reporter:
    """Sends notes to the `pcs_dask` logger and shows no bars. The command line overrides both."""

    def note(self, text: str) -> None:
        logger.info(text)

    def warn(self, text: str) -> None:
        logger.warning(text)

    @contextmanager
    def bar(self, label: str, total: int) -> Iterator[Callable[[int], None]]:  # noqa: ARG002
        """Yield a function that takes the number of rows just finished."""
        yield lambda _rows: None


class SilentReporter(Reporter):
    """For work that repeats what has been reported already."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass
