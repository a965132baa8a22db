"""Failures that a user can act on. Each message names the value, the limit and the remedy."""

from collections.abc import Iterator


class InputError(ValueError):
    """The data or the options cannot be used. The command line exits with status 2."""


class ConflictError(InputError):
    """An output exists that was made from other settings or other data; `--overwrite` resolves it."""

    def __str__(self) -> str:
        return f"{self.args[0]} Choose another output, or pass --overwrite to redo it."


class RunError(RuntimeError):
    """The input is fine, but the work cannot go on. The command line exits with status 1."""


class StorageError(RunError):
    """A request to a storage service failed. If it is `transient`, repeating it may succeed."""

    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then the exceptions that it was raised from or raised while handling."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


class ModelRejectedError(RunError):
    """Validation kept the current model. The command has done all else, and `summary` is its result."""

    def __init__(self, message: str, summary: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.summary = summary or {}
