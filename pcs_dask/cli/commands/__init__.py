"""The commands' parameters. Each command imports its implementation when it runs, so that --help stays quick."""

from importlib import import_module
from pkgutil import iter_modules


def register_commands() -> None:
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
