"""What all groups of options share: constrained types, and their validation."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any

from annotated_types import Ge, Lt, Predicate

from pcs_dask.errors import InputError
from pcs_dask.text import parse_seconds, parse_size

MAX_SIDE = 1024
MESSAGES = {
    "greater_than_equal": "must be at least {ge:g}",
    "greater_than": "must be above {gt:g}",
    "less_than": "must be below {lt:g}",
}
"""By pydantic's error type."""


def parse_sides(size: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d{0,3})\s*[x\N{MULTIPLICATION SIGN}]\s*([1-9]\d{0,3})\s*", size.lower())
    if not match or max(sides := (int(match[1]), int(match[2]))) > MAX_SIDE:
        raise InputError(f"--size takes HEIGHTxWIDTH, each from 1 to {MAX_SIDE:,}, such as 48x42; not {size!r}.")
    return sides


type Settings = dict[str, Any]
"""The options that change an output's values, by name."""

Count = Annotated[int, Ge(1)]
Fraction = Annotated[float, Ge(0), Lt(1)]
Size = Annotated[str, Predicate(parse_size)]
Duration = Annotated[str, Predicate(parse_seconds)]
ImageSize = Annotated[str, Predicate(parse_sides)]


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, _validate_option(field.name, field.type, value))


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_given_options(options: Options, group: type[Options]) -> dict[str, Any]:
    """Return those options of `group` that have a value."""
    return {field.name: value for field in fields(group) if (value := getattr(options, field.name)) is not None}


def validate_no_stray_options(settings: Settings, names: Iterable[str], choice: str) -> None:
    """Refuse options that `choice` would ignore."""
    for name in names:
        if name in settings:
            raise InputError(f"{format_flag(name)} does not go with {choice}.")


def describe_validation_error(subject: str, error: Any) -> str:
    """Return one sentence for pydantic's ValidationError about the option that `subject` names."""
    first = error.errors()[0]
    if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
        return str(cause)
    template = MESSAGES.get(first["type"])
    problem = template.format(**first["ctx"]) if template else first["msg"].replace("Input should", "must")
    return f"{subject} {problem}, not {first['input']!r}."


def _validate_option(name: str, annotation: Any, value: Any) -> Any:
    from pydantic import ValidationError  # Only here, so that a command without options saves the import.

    try:
        return _get_adapter(annotation).validate_python(value)
    except ValidationError as error:
        raise InputError(describe_validation_error(format_flag(name), error)) from None


@cache
def _get_adapter(annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(annotation, config=ConfigDict(coerce_numbers_to_str=True))
