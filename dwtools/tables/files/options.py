"""How to read a file, where the file cannot say."""

import codecs
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from dwtools.config.options import Names, Options
from dwtools.core.names import find
from dwtools.core.types import Type, parse_type

SAMPLE_ROWS = 200
FormatName = Literal[
    "csv", "fixed", "jsonl", "json", "xml", "excel", "parquet", "feather", "sas", "xport", "spss", "stata", "access"
]


def _type(given: Any) -> Type:
    return given if isinstance(given, Type) else parse_type(getattr(given, "__name__", None) or str(given))


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"Python knows no encoding {name!r}") from None


def _positions(span: tuple[int, int | None]) -> tuple[int, int | None]:
    if span[0] < 1 or (span[1] is not None and span[1] < span[0]):
        raise ValueError("give each column its first and last position, counting from 1")
    return span


def _rising(lines: tuple[int, ...]) -> tuple[int, ...]:
    if not lines or list(lines) != sorted(set(lines)) or lines[0] < 1:
        raise ValueError("give the header's lines in order, counting from 1")
    return lines


def _variable(given: str) -> str:
    if not re.fullmatch(r"\$\{\w+\}", given):
        raise ValueError("options are stored, so put it in an environment variable, and write '${ITS_NAME}' here")
    return given


def _markers(given: Any) -> Any:
    if isinstance(given, list | tuple) and None in given:
        raise ValueError("put quotes around each marker, as in ['NULL']")
    return [given] if isinstance(given, str | int | float) else given


_Markers = Annotated[tuple[str, ...], BeforeValidator(_markers, json_schema_input_type=str | list[str | float])]


class FileOptions(Options):
    types: dict[str, Annotated[InstanceOf[Type], BeforeValidator(_type)]] = Field(default_factory=dict)
    format: FormatName | None = None
    member: Annotated[str, Field(min_length=1)] | None = None
    passphrase: Annotated[str, AfterValidator(_variable)] | None = None
    control: bool | Annotated[str, Field(pattern=r"^[^/\\]+$")] | None = None
    control_totals: Names | None = None
    counts_header: bool = False
    records: Annotated[str, Field(min_length=1)] | tuple[str, ...] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=8)] | None = None
    quote: Annotated[str, Field(max_length=1)] | None = None
    escape: Annotated[str, Field(max_length=1)] | None = None
    short_rows: Literal["pad"] | None = None
    nulls: _Markers | dict[str, _Markers] | None = None
    header: Annotated[int, Field(ge=0)] | Annotated[tuple[int, ...], AfterValidator(_rising)] | None = None
    first_row: Annotated[int, Field(ge=1)] | None = None
    footer: Annotated[int, Field(ge=0)] | None = None
    positions: dict[str, Annotated[tuple[int, int | None], AfterValidator(_positions)]] | None = None
    sheet: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    date_format: str | tuple[str, ...] | None = None
    first_year: Annotated[int, Field(ge=1, le=9900)] | None = None
    decimal: Literal[".", ","] | None = None
    error_cells: Literal["hold", "null"] = "hold"

    @property
    def date_formats(self) -> tuple[str, ...]:
        return (self.date_format,) if isinstance(self.date_format, str) else self.date_format or ()

    def nulls_of(self, column: str) -> tuple[str, ...]:
        """Return what stands for no value in a column."""
        if isinstance(self.nulls, dict):
            return tuple(self.nulls.get(find(column, self.nulls) or "", ()))
        return tuple(self.nulls or ())

    @property
    def path_of_records(self) -> list[str]:
        """The names in `records=`. There are none for the top of a document."""
        names = self.records.split(".") if isinstance(self.records, str) else self.records or ()
        return [name for name in names if name]

    @property
    def header_lines(self) -> tuple[int, ...]:
        """The lines that `header=` names."""
        if isinstance(self.header, int):
            return (self.header,) if self.header else ()
        return tuple(self.header or ())

    @property
    def sample_rows(self) -> int:
        """How many rows to look at, to find the file's layout."""
        return max(self.header_lines, default=0) + SAMPLE_ROWS
