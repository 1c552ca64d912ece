"""What a receiver asks of a file. An option that `dw.read` has too means the same there."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dwtools.config.options import Names, Options
from dwtools.config.source_location import SourceLocation
from dwtools.core.errors import ConfigError
from dwtools.core.types import INTEGER, MAX_DIGITS, TIMESTAMP, parse_type
from dwtools.tables.files.options import _encoding

Format = Literal["csv", "fixed", "jsonl", "excel", "parquet"]
Character = Annotated[str, Field(min_length=1, max_length=1)]

NARROW = {"int16": INTEGER, "int32": INTEGER, "timestamp_ms": TIMESTAMP}  # Parquet's own, and what each narrows
DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".psv": "|", ".txt": ",", ".dat": ","}
_SUFFIXES: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".xlsx": "excel"}
_SUFFIXES |= {".parquet": "parquet", ".pq": "parquet"}

_PACKED = {".zip", ".7z", ".bz2", ".xz", ".zst", ".tar", ".tgz", ".xls", ".xlsb", ".xlsm", ".ods"}  # never plain text

_ALWAYS = {"format", "columns", "order", "control", "totals", "source", "value", "type"}
_SPELLED = {"date_format", "timestamp_format", "booleans", "decimals"}
_TEXT = {*_SPELLED, "encoding", "bom", "line_end"}
_FLAT = {*_TEXT, "header", "null_text", "decimal", "width", "align", "pad", "sign", "implied"}
_APPLY = {  # the options of a file, and of its columns
    "csv": {*_FLAT, "delimiter", "quote", "quoting", "escape", "formulas"},
    "fixed": _FLAT,
    "jsonl": _TEXT,
    "excel": {*_SPELLED, "header", "sheet"},
    "parquet": _SPELLED,
}


def _type(given: Any) -> str:
    name = getattr(given, "__name__", None) or str(given)
    return name if name in NARROW else str(parse_type(name))


def _different(pair: tuple[str, str]) -> tuple[str, str]:
    if pair[0].strip() == pair[1].strip():
        raise ValueError("give one text for true and another for false")
    return pair


def _text(given: Any) -> str:
    """Refuse all but text. YAML reads NULL as nothing, +1 as 1 and 1.10 as 1.1, so only text says what to write."""
    if not isinstance(given, str):
        raise ValueError('give text, in quotes, such as "NULL" or "0.00"')
    return given


Booleans = Annotated[tuple[str, str], AfterValidator(_different)]
Text = Annotated[str, BeforeValidator(_text)]


class ColumnOptions(Options):
    source: Annotated[str | None, Field(alias="from")] = None
    value: Text | None = None
    type: Annotated[str, BeforeValidator(_type)] | None = None
    width: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    align: Literal["left", "right"] | None = None
    pad: Character | None = None
    decimals: Annotated[int, Field(ge=0, le=MAX_DIGITS)] | None = None
    implied: bool = False
    sign: Literal["leading", "trailing", "none"] | None = None
    date_format: str | None = None
    booleans: Booleans | None = None
    null_text: Annotated[str | None, BeforeValidator(_text)] = None

    @property
    def is_constant(self) -> bool:
        return "value" in self.model_fields_set

    @property
    def is_formatted(self) -> bool:
        return self.decimals is not None or bool(self.sign or self.date_format or self.booleans)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.is_constant and (self.source or self.type not in (None, "text") or self.is_formatted):
            raise ConfigError(
                "value= is text that is written as it is. Leave out from=, type= and any format.",
                option=("value", "from", "type"),
            )
        if self.implied and self.decimals is None:
            raise ConfigError(
                "implied= leaves out the decimal mark. Say where it would be, with decimals=.",
                option=("implied", "decimals"),
            )
        if (self.pad or self.align) and not self.width:
            raise ConfigError("pad= and align= fill a width. Give width= too.", option=("pad", "align", "width"))
        return self


def _columns(given: Any) -> Any:
    """Read `columns=`: a list of names, or each name with its source's name or its options."""
    if isinstance(given, str):
        given = [given]
    if isinstance(given, list | tuple) and all(isinstance(name, str) for name in given):
        if twice := [name for name, count in Counter(given).items() if count > 1]:
            raise ValueError(f"it names {twice[0]!r} twice")
        given = dict.fromkeys(given)
    if not isinstance(given, dict) or not given:
        raise ValueError("give a list of names, or a mapping from each name in the file to its source or its options")
    if any(type(name) is not int and not isinstance(name, str) for name in given):
        raise ValueError('put a name such as "1.10", "true" or "null" in quotes')
    specs = {str(name): {"from": spec} if isinstance(spec, str) else spec for name, spec in given.items()}
    if odd := [name for name, spec in specs.items() if not isinstance(spec, dict | None)]:
        raise ValueError(f"give {odd[0]!r} its source's name, or options such as {{'width': 5}}")
    return {name: ColumnOptions.check(f"column {name!r}", {} if spec is None else spec) for name, spec in specs.items()}


class Layout(Options):
    format: Format | None = None
    columns: Annotated[dict[str, ColumnOptions], BeforeValidator(_columns)] | None = None
    order: Names = ()
    header: bool | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    bom: bool | None = None
    line_end: Literal["\n", "\r\n", "\r", ""] = "\n"
    delimiter: Character = ","
    quote: Annotated[str, Field(max_length=1)] = '"'
    quoting: Literal["minimal", "text", "all"] = "minimal"
    escape: Character | None = None
    formulas: Literal["refuse", "escape", "keep"] = "refuse"
    null_text: Text = ""
    decimal: Literal[".", ","] = "."
    date_format: str | None = None
    timestamp_format: str | None = None
    booleans: Booleans | None = None
    sheet: str | None = None
    control: bool = True
    totals: Names = ()

    @classmethod
    def of(cls, path: Path, given: dict[str, Any]) -> "Layout":
        """Return the checked options, with the format, delimiter and header that the file's name and columns imply."""
        layout = cls.check(path.name, given)
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix in _PACKED and not layout.format:
            raise ConfigError(f"{path.name}: a {suffix} file cannot be written. Name a .xlsx, text or .gz file.")
        format = layout.format or _SUFFIXES.get(suffix) or layout._text_format(suffix)
        if format is None:
            raise ConfigError(
                f"The name {path.name} does not tell its format. Set format= to one of {', '.join(_APPLY)}.",
                option="format",
            )
        header = format in ("csv", "excel") if layout.header is None else layout.header
        implied: dict[str, Any] = {"format": format, "header": header}
        if "delimiter" not in given and format == "csv":
            implied["delimiter"] = DELIMITERS.get(suffix, ",")
        layout = layout.model_copy(update=implied)
        with SourceLocation(None, path.name).blamed():
            layout._refuse_misplaced(set(given))
            layout._refuse_conflict(path)
        return layout

    def _text_format(self, suffix: str) -> Format | None:
        """Return the kind of text file that the options or the suffix imply, if any."""
        if "delimiter" in self.model_fields_set or suffix in DELIMITERS.keys() - {".txt", ".dat"}:
            return "csv"
        if any(column.width for column in (self.columns or {}).values()):
            return "fixed"
        return "csv" if suffix in DELIMITERS else None

    def _refuse_misplaced(self, given: set[str]) -> None:
        """Refuse an option that the format has no use for, and a layout that lacks one that it needs."""
        allowed = _ALWAYS | _APPLY[str(self.format)]
        if unused := given - allowed:
            raise ConfigError(
                f"{min(unused)}= does not apply to the format {self.format}. Leave it out.", option=min(unused)
            )
        if self.format == "fixed" and not self.columns:
            raise ConfigError("fixed width needs columns=, such as columns={'code': {'width': 7}}.", option="columns")
        for name, column in (self.columns or {}).items():
            if unused := column.model_fields_set - allowed:
                raise ConfigError(
                    f"{min(unused)}=, of column {name!r}, does not apply to the format {self.format}. Leave it out.",
                    option=("columns", name, min(unused)),
                )
            if self.format == "fixed" and not column.width:
                raise ConfigError(
                    f"column {name!r} has no width=, which each column of a fixed-width file needs.",
                    option=("columns", name),
                )
            if column.type in NARROW and self.format != "parquet":
                raise ConfigError(
                    f"column {name!r} has the type {column.type}, which only Parquet has. Use {NARROW[column.type]}.",
                    option=("columns", name),
                )

    def _refuse_conflict(self, path: Path) -> None:
        escape = None if self.escape == self.quote else self.escape
        marks = [mark for mark in (self.delimiter, self.quote, escape, "\r", "\n") if mark]
        if len(set(marks)) < len(marks):
            raise ConfigError(
                "delimiter=, quote= and escape= must differ from each other, and from a line break.",
                option=("delimiter", "quote", "escape"),
            )
        if not self.quote and self.quoting != "minimal":
            raise ConfigError(
                f'quoting="{self.quoting}" needs a quote, and quote="" says that there is none. Leave one out.',
                option="quoting",
            )
        if not self.line_end and self.format != "fixed":
            raise ConfigError(
                'only fixed width can do without a line end. Set line_end= to "\\n" or "\\r\\n".', option="line_end"
            )
        if self.totals and not self.control:
            raise ConfigError(
                "totals= go in the control file, which control=False leaves out. Leave one out.", option="totals"
            )
        if path.suffix.lower() == ".gz" and self.format in ("excel", "parquet"):
            raise ConfigError(
                f"the format {self.format} is compressed already. Leave .gz out of the name.", option="format"
            )
