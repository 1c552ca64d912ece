"""What a diff can be told."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from dwtools.config.options import Names, Options, to_span


def _tolerance(given: Any) -> Any:
    return {str(name): to_span(span) for name, span in given.items()} if isinstance(given, dict) else to_span(given)


class DiffOptions(Options):
    key: Names | None = None
    columns: Names | None = None
    exclude: Names = ()
    where: str | None = None
    rename: dict[str, str] = Field(default_factory=dict)
    tolerance: Annotated[dict[str, Any] | timedelta | Decimal, PlainValidator(_tolerance)] = Field(default_factory=dict)
    ignore_case: bool | Names = False
    ignore_whitespace: bool | Names = False
    sensitive: Names = ()
    method: Literal["rows", "checksum"] = "rows"
