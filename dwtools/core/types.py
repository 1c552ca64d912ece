"""Logical types: what a value is, whichever engine or file holds it."""

import re
from dataclasses import dataclass
from enum import StrEnum

from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest

MAX_DIGITS = 38
_INTEGER_DIGITS = 19
_ROOMY_DIGITS = 18  # the most that fit in 64 bits, so room up to here is free


class Kind(StrEnum):
    UNKNOWN = "unknown"  # nothing declares a type, and no value has shown one
    BOOLEAN = "boolean"
    INTEGER = "integer"
    DECIMAL = "decimal"
    FLOAT = "float"
    TEXT = "text"
    BINARY = "binary"
    DATE = "date"
    TIME = "time"
    TIMESTAMP = "timestamp"
    TIMESTAMPTZ = "timestamptz"


NUMBERS = frozenset({Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT})
DATES = frozenset({Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ})


@dataclass(frozen=True)
class Type:
    """A kind, with decimal digits or a float's mantissa bits. A decimal of precision 0 is sized by its values."""

    kind: Kind
    precision: int = 0
    scale: int = 0

    def __str__(self) -> str:
        if self.kind is Kind.DECIMAL and self.precision:
            return f"decimal({self.precision},{self.scale})"
        return "real" if self == REAL else self.kind.value

    @property
    def whole_digits(self) -> int:
        return _INTEGER_DIGITS if self.kind is Kind.INTEGER else self.precision - self.scale


UNKNOWN = Type(Kind.UNKNOWN)
BOOLEAN = Type(Kind.BOOLEAN)
INTEGER = Type(Kind.INTEGER)
DECIMAL = Type(Kind.DECIMAL)
REAL = Type(Kind.FLOAT, 24)
FLOAT = Type(Kind.FLOAT, 53)
TEXT = Type(Kind.TEXT)
BINARY = Type(Kind.BINARY)
DATE = Type(Kind.DATE)
TIME = Type(Kind.TIME)
TIMESTAMP = Type(Kind.TIMESTAMP)
TIMESTAMPTZ = Type(Kind.TIMESTAMPTZ)

_NAMES = {
    str(t): t for t in (BOOLEAN, INTEGER, DECIMAL, REAL, FLOAT, TEXT, BINARY, DATE, TIME, TIMESTAMP, TIMESTAMPTZ)
} | {
    "bool": BOOLEAN,
    "int": INTEGER,
    "bigint": INTEGER,
    "numeric": DECIMAL,
    "double": FLOAT,
    "str": TEXT,
    "string": TEXT,
    "varchar": TEXT,
    "datetime": TIMESTAMP,
}


def decimal(precision: int | None, scale: int | None) -> Type:
    """Return a database's decimal type. One that is unsized, or beyond 38 digits, is sized by its values."""
    scale = scale or 0
    if precision and 0 <= scale <= precision <= MAX_DIGITS:
        return Type(Kind.DECIMAL, precision, scale)
    return DECIMAL


def roomy_decimal(whole_digits: int, scale: int) -> Type:
    return Type(Kind.DECIMAL, max(whole_digits + scale, _ROOMY_DIGITS), scale)


def parse_type(name: str) -> Type:
    """Return the type that a user names in `types=`."""
    spelling = name.lower().replace(" ", "")
    if sized := re.fullmatch(r"(?:decimal|numeric)\((\d+)(?:,(\d+))?\)", spelling):
        found = decimal(int(sized[1]), int(sized[2] or 0))
        if not found.precision:
            raise ConfigError(f"The type {name} is not possible: a decimal has 1 to {MAX_DIGITS} digits in all.")
        return found
    if spelling not in _NAMES:
        raise ConfigError(f"There is no type {name!r}. {suggest(spelling, _NAMES)}", value=name)
    return _NAMES[spelling]


def widen(stored: Type, other: Type) -> Type | None:
    """Return the narrowest type that keeps every value of both, or None if only text would."""
    if stored == other or other == UNKNOWN:
        return stored
    if stored == UNKNOWN:
        return other
    kinds = {stored.kind, other.kind}
    if kinds == {Kind.FLOAT}:
        return FLOAT
    if kinds == {Kind.DATE, Kind.TIMESTAMP}:
        return TIMESTAMP
    if kinds <= {Kind.INTEGER, Kind.DECIMAL} and DECIMAL not in (stored, other):
        if stored == INTEGER and other.scale == 0 and other.precision < _INTEGER_DIGITS:
            return INTEGER
        scale = max(stored.scale, other.scale)
        precision = max(stored.whole_digits, other.whole_digits) + scale
        return Type(Kind.DECIMAL, precision, scale) if precision <= MAX_DIGITS else None
    return None


@dataclass(frozen=True)
class Limit:
    """How a database column holds less than its logical type, such as SMALLINT or VARCHAR(20)."""

    values: tuple[int, int] | None = None
    length: int | None = None
    padded: bool = False  # CHAR: trailing spaces are not kept
    second_digits: int | None = None
    charset: str | None = None  # one that lacks some characters


def integer_limit(bits: int, unsigned: bool = False) -> Limit:
    if unsigned:
        return Limit(values=(0, min(2**bits, 2**63) - 1))
    return Limit(values=(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


@dataclass(frozen=True)
class Column:
    name: str
    type: Type
    nullable: bool = True
    limit: Limit | None = None
    native: str = ""  # the engine's own type, where its dialect must read the column specially
