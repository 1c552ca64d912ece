"""Checked options, shared by a function's keyword arguments and the plan's entries."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str | int) else value)]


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
