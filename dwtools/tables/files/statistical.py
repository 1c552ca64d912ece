"""The files of SAS, SPSS and Stata. They store every number as a float, so a column's values decide its type."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.types import Column
from dwtools.dialects import Raw, Workspace
from dwtools.tables.conversion.text import STRINGS
from dwtools.tables.files import grid
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged

_CELLS_AT_ONCE = 5_000_000
_CARD = 80  # bytes in each line of a transport file
_CLOCK_STEP = timedelta(microseconds=10)  # a float of seconds since 1582 is no finer


@dataclass(frozen=True)
class Program:
    name: str
    reader: str  # pyreadstat's function
    ticks: int = 1  # in a second of a time

    def stage(self, workspace: Workspace, path: Path, options: FileOptions) -> Staged:
        _, described = self._read(path, options, metadataonly=True)
        kinds = described.readstat_variable_types
        if len(kinds) > grid.MAX_COLUMNS:
            raise DataError(f"{path.name} has {len(kinds):,} columns, and dwtools reads up to {grid.MAX_COLUMNS:,}.")
        if self is XPORT:
            _check_transport_file(path, sum(described.variable_storage_width.values()))
        rows = (grid.Record(number, row) for number, row in enumerate(self._rows(path, options, kinds), 1))
        table = grid.receive_records(workspace, path.name, grid.Layout(tuple(kinds), 0, 1), rows)
        columns = (Column(name, types.UNKNOWN, native=STRINGS if kinds[name] == "string" else "") for name in kinds)
        spelling = grid.spelling_with_point(options)
        return Staged(workspace, path.name, Raw(table, tuple(columns)), spelling, {"format": self.name})

    def _read(self, path: Path, options: FileOptions, **how: Any) -> Any:
        try:
            import pyreadstat
        except ImportError:
            raise ConfigError(
                f'{path.name} needs pyreadstat, which is not installed. Next: pip install "dwtools[statistics]"'
            ) from None
        if self is not XPORT:
            how["user_missing"] = True  # or a code such as 99 for "refused" would be lost
        try:
            return getattr(pyreadstat, self.reader)(path, output_format="dict", encoding=options.encoding, **how)
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError):
            raise DataError(
                f"{path.name} cannot be read as a file of {self.name}. If it is damaged or cut short, export it "
                "again. If its text is in an encoding that it does not name, set encoding=."
            ) from None

    def _rows(self, path: Path, options: FileOptions, kinds: dict[str, str]) -> Iterator[tuple[str | None, ...]]:
        size = _CELLS_AT_ONCE // max(len(kinds), 1)
        for offset in itertools.count(0, size):
            part = {"row_offset": offset, "row_limit": size}
            values, _ = self._read(path, options, **part)
            # pyreadstat would read a time of 36 hours as 12:00.
            if times := [name for name in kinds if any(isinstance(value, time) for value in values[name])]:
                ticks, _ = self._read(path, options, usecols=times, disable_datetime_conversion=True, **part)
                values |= {name: [self._clock(value) for value in ticks[name]] for name in times}
            columns = [[_text(value, kind) for value in values[name]] for name, kind in kinds.items()]
            yield from zip(*columns, strict=True)
            if not columns or len(columns[0]) < size:
                return

    def _clock(self, ticks: Any) -> Any:
        if not isinstance(ticks, int | float) or math.isnan(ticks):
            return ticks
        all_minutes, seconds = divmod(Decimal(repr(abs(ticks))) / self.ticks, 60)
        hours, minutes = divmod(int(all_minutes), 60)
        return _Clock(f"{'-' if ticks < 0 else ''}{hours:02}:{minutes:02}:{seconds:09.6f}".removesuffix(".000000"))


class _Clock(str):
    """A time of day or a duration, as text."""

    __slots__ = ()


SAS = Program("SAS", "read_sas7bdat")
XPORT = Program("SAS transport", "read_xport")
SPSS = Program("SPSS", "read_sav")
STATA = Program("Stata", "read_dta", ticks=1000)


def _text(value: Any, kind: str) -> str | None:
    """Return a value in the fewest digits that give it back. These programs write empty text for no value."""
    if value is None or kind == "string" or isinstance(value, _Clock):
        return value or None
    if isinstance(value, str):
        return f".{value}"  # a special missing value
    if isinstance(value, datetime):
        return str(datetime.min + round((value - datetime.min) / _CLOCK_STEP) * _CLOCK_STEP)
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return None
    if kind == "float":
        import numpy as np

        value = float(str(np.float32(value)))
    return repr(value).removesuffix(".0")


def _check_transport_file(path: Path, row_size: int) -> None:
    """Refuse a file that ends within a row, or has a second table. It states no count, so pyreadstat would read on."""
    size = path.stat().st_size
    with path.open("rb") as file:
        cards = iter(lambda: file.read(_CARD), b"")
        for card in cards:
            if re.match(rb"HEADER RECORD\*{7}OBS", card):
                break
        start = file.tell()
        if any(card.startswith(b"HEADER RECORD*******MEMB") for card in cards):
            raise DataError(f"{path.name} holds several tables. Export each as a file of its own.")
        file.seek(size - (size - start) % max(row_size, 1))
        rest = file.read()
    if size % _CARD or rest.strip(b" \0"):
        raise DataError(f"{path.name} ends within a row, so it has been cut short. Fetch it again.")
