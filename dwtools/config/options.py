"""Checked options, shared by a function's keyword arguments and the plan's entries."""

import re
from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str | int) else value)]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DURATION = re.compile(r"(\d{1,6}(?:\.\d+)?) *(s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)", re.I)


def to_span(value: Any) -> timedelta | Decimal:
    """A distance: a duration such as "15 minutes", or a number."""
    if isinstance(value, str) and (spelled := _DURATION.fullmatch(value.strip())):
        value = timedelta(**{_UNITS[spelled[2][0].lower()]: float(spelled[1])})
    if isinstance(value, timedelta) and value >= timedelta(0):
        return timedelta(value.days, value.seconds, value.microseconds)
    if re.fullmatch(r"\d+(\.\d+)?([eE][-+]?\d\d?)?", str(value)):
        return Decimal(str(value))
    raise ValueError("it should be a duration such as '15 minutes', or a number")


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @classmethod
    def check(cls, subject: str, given: Mapping[str, Any]) -> Self:
        """The options, or one error that lists all that is wrong with them."""
        try:
            return cls.model_validate(given)
        except ConfigError as error:
            raise ConfigError(f"{subject}: {error}") from None
        except ValidationError as error:
            known = [field.alias or name for name, field in cls.model_fields.items()]
            problems: dict[str, str] = {}
            for problem in error.errors(include_input=False):
                name = str(problem["loc"][0]) if problem["loc"] else "the entry"
                if problem["type"] == "extra_forbidden":
                    problems[name] = f"There is no option {name!r}. {suggest(name, known)}"
                else:
                    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
                    problems.setdefault(name, f"{name}= is wrong: {reason}.")
            raise ConfigError(f"{subject}: {' '.join(problems.values())}") from None
