"""Checked options, shared by a function's keyword arguments and the plan's entries."""

import re
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from dwtools.config.scalars import names_in
from dwtools.config.source_location import SourceLocation
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest

Names = Annotated[tuple[str, ...], BeforeValidator(names_in, json_schema_input_type=str | list[str] | None)]

_SYNONYMS = {  # what other tools call our options
    **dict.fromkeys(["source", "table", "file"], "from"),
    **dict.fromkeys(["primary_key", "unique_key", "pk"], "key"),
    **dict.fromkeys(["type", "history"], "kind"),
    **dict.fromkeys(["sep", "separator"], "delimiter"),
    "watermark": "cursor",
}
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DURATION = re.compile(r"(\d{1,6}(?:\.\d+)?) *(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)", re.I)


def to_span(value: Any) -> timedelta | Decimal:
    """Return a distance that is given as a duration, such as "15 minutes", or as a number."""
    if isinstance(value, str) and (spelled := _DURATION.fullmatch(value.strip())):
        value = timedelta(**{_UNITS[spelled[2][0].lower()]: float(spelled[1])})
    if isinstance(value, timedelta) and value >= timedelta(0):
        return timedelta(value.days, value.seconds, value.microseconds)
    if re.fullmatch(r"\d+(\.\d+)?([eE][-+]?\d\d?)?", str(value)):
        return Decimal(str(value))
    raise ValueError("it should be a duration such as '15 minutes', or a number")


def folded(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return options with their names in lower case. Refuse one that is given in two spellings."""
    found: dict[str, Any] = {}
    for name, value in given.items():
        if (own := str(name).lower()) in found:
            raise ConfigError(f"{name!r} is given twice, in two spellings. Keep one.", value=name)
        found[own] = value
    return found


def _words(annotation: Any) -> tuple[Any, ...]:
    """Return the words among which an option chooses."""
    parts = get_args(annotation)
    return parts if get_origin(annotation) is Literal else tuple(word for part in parts for word in _words(part))


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        found = folded(given)
        for name, value in found.items():
            if isinstance(value, str) and not value.islower() and (field := cls.model_fields.get(name)):
                found[name] = value.lower() if value.lower() in _words(field.annotation) else value
        return found

    @classmethod
    def check(cls, subject: str | SourceLocation, given: Mapping[str, Any]) -> Self:
        """Return the options, or raise one error that lists all that is wrong with them."""
        location = subject if isinstance(subject, SourceLocation) else SourceLocation(None, subject)
        try:
            return cls.model_validate(given)
        except ConfigError as error:
            raise location.cite(error) from None
        except ValidationError as error:
            known = [field.alias or name for name, field in cls.model_fields.items()]
            problems: dict[str, tuple[SourceLocation, str]] = {}
            for problem in error.errors(include_input=False):
                name, *inner = map(str, problem["loc"] or ["the entry"])
                problems.setdefault(name, (location.at(*problem["loc"]), _explained(problem, name, inner, known)))
            raise _one_error(problems) from None


def _explained(problem: Mapping[str, Any], name: str, inner: list[str], known: list[str]) -> str:
    """Return one of pydantic's problems as a sentence. It is with the option `name`, or with `inner` parts of that."""
    if problem["type"] == "extra_forbidden":
        if inner:
            return f"{name}= has no option {inner[-1]!r}. Check its spelling."
        ours = _SYNONYMS[name] if _SYNONYMS.get(name) in known else name
        return f"There is no option {name!r}. {suggest(ours, known)}"
    if problem["type"] == "missing" and not inner:
        return f"{name}= is required. Add it."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    reason = reason.partition(", unable to parse")[0]
    reason = reason.replace("be a valid dictionary", "hold names and values, as in {name: value}")
    return f"{name}= is wrong: {reason}."


def _one_error(problems: Mapping[str, tuple[SourceLocation, str]]) -> ConfigError:
    """Return an error with a line for each place, given where each faulty option is written and what is wrong."""
    by_place: dict[str, list[str]] = {}
    for location, text in problems.values():
        by_place.setdefault(str(location), []).append(text)
    lines = [f"{place}: {' '.join(texts)}" for place, texts in by_place.items()]
    error = ConfigError(hide_passwords("\n".join(lines)), option=list(problems))
    first, _ = next(iter(problems.values()))
    error.place = str(first)
    error.cites_line = first.has_line
    return error
