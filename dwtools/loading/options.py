"""What a load can be told, in Python and in the plan alike."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from dwtools.capture.points import to_point
from dwtools.config.options import Names, to_span
from dwtools.core.errors import ConfigError
from dwtools.dialects import Point
from dwtools.tables.files.options import FileOptions


def _interval(given: Any) -> tuple[Point, Point]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError("it should be a start and an end")
    start, end = map(to_point, given)
    if type(start) is not type(end) or not start < end:  # type: ignore[operator]
        raise ValueError("its start should come before its end, which is not included")
    return start, end


def _fraction(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError("it should be a fraction from 0 to 1")
    return given


class LoadOptions(FileOptions):
    key: Names | None = None
    cursor: Literal[False] | str | None = None
    lookback: Annotated[timedelta | Decimal, PlainValidator(to_span)] | None = None
    capture: Literal["audit", "log", "debezium"] | None = None
    deleted: str | None = None
    missing: Literal["delete", "keep"] | None = None
    max_delete: Annotated[float, BeforeValidator(_fraction), Field(ge=0, le=1)] = 0.5
    full: bool = False
    interval: Annotated[tuple[Point, Point], PlainValidator(_interval)] | None = None
    adopt: bool = False
    dry_run: bool = False
    unresolved_codes: Literal["reject", "nav"] = "reject"
    unresolved_references: Literal["reject", "nav"] = "reject"

    @model_validator(mode="after")
    def _one_mode(self) -> Self:
        if self.full and self.interval:
            raise ConfigError("full= and interval= exclude each other. Keep one.")
        for name in ("cursor", "lookback", "interval", "deleted", "missing") if self.capture else ():
            if getattr(self, name):
                raise ConfigError(f'With capture="{self.capture}", {name}= does not apply. Leave it out.')
        return self

    @property
    def for_file(self) -> dict[str, Any]:
        """The options that were given on how to read a file."""
        return {name: getattr(self, name) for name in self.model_fields_set & set(FileOptions.model_fields) - {"types"}}
