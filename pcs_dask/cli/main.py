"""The entry point, and the exit status of each error."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError, ValidationError

from pcs_dask.cli.app import app
from pcs_dask.cli.commands import register_commands
from pcs_dask.errors import InputError, RunError, iterate_causes
from pcs_dask.options.base import describe_validation_error

INTERRUPTED_STATUS = 128 + signal.SIGINT

register_commands()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Under cron or Windows, the default cannot hold every name.
    # Freeing one large buffer makes glibc keep smaller ones, instead of mapping and faulting them in for each chunk.
    bytes(31 * 2**20)
    status = run_command(sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Exit handlers delete the scratch copies.
    sys.exit(status)


def run_command(arguments: Sequence[str]) -> int:
    """Return the exit status: 0 done, 2 bad input or usage, 130 interrupted, 1 anything else."""
    try:
        return int(app(arguments, exit_on_error=False, print_error=False, result_action="return_value") or 0)
    except BaseException as error:
        # Cleanup code and extension modules can raise another error while they handle the interrupt.
        if any(isinstance(cause, KeyboardInterrupt) for cause in iterate_causes(error)):
            print("interrupted: the finished work is kept; repeat the command to resume.", file=sys.stderr)
            return INTERRUPTED_STATUS
        match error:
            case ValidationError(argument=argument, __cause__=cause) if argument and hasattr(cause, "errors"):
                # Once pydantic is imported, cyclopts validates with it, and repeats its multi-line report.
                return _report_error(describe_validation_error(argument.name, cause), 2)
            case InputError() | CycloptsError():
                return _report_error(error, 2)
            case BrokenPipeError():  # The reader, such as `head`, has closed the pipe.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return 1
            case RunError():
                return _report_error(error, 1)
            case OSError() | MemoryError():
                remedy = "Nothing is lost; repeat the command once that is fixed."
                return _report_error(f"{type(error).__name__}: {error}. {remedy}", 1)
        raise


def _report_error(message: object, status: int) -> int:
    from pcs_dask.text import escape_controls

    print(f"error: {escape_controls(' '.join(str(message).split()))}", file=sys.stderr)
    return status
