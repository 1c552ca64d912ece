"""What a dimension's load can be told, in Python and in the plan alike."""

from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, model_validator

from dwtools.config.options import Names
from dwtools.config.scalars import names_in
from dwtools.core.errors import ConfigError
from dwtools.loading.options import LoadOptions

OPEN_END = datetime(9999, 12, 31)
TICK = timedelta(microseconds=1)  # the least step between two instants
TYPES = ("type0", "type1", "type2", "type3", "type4", "type6")


def to_time(given: Any) -> datetime:
    try:
        given = datetime.fromisoformat(given.strip()) if isinstance(given, str) else given
        if isinstance(given, datetime):
            return datetime.combine(given.date(), given.timetz())
        if isinstance(given, date):
            return datetime(given.year, given.month, given.day)
    except ValueError:
        pass
    raise ValueError("it should be a date or a time, such as 2026-03-01 or 2026-03-01 18:30+01:00")


def in_utc(time: datetime, zone: str | None = None) -> datetime:
    """Return a time in UTC, without a zone. One that has no zone is in `zone`, or else in UTC already."""
    if time.tzinfo is None and zone is not None:
        # In a repeated or skipped hour it has two readings. DuckDB takes the later, which has the lesser offset.
        readings = [time.replace(tzinfo=ZoneInfo(zone), fold=fold) for fold in (0, 1)]
        time = min(readings, key=lambda reading: reading.utcoffset() or timedelta(0))
    try:
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    except OverflowError:
        raise ConfigError(f"{time} is outside the years 1 to 9999 in UTC. Give another time.") from None


def _zone(name: str) -> str:
    try:
        return str(ZoneInfo(name))
    except (KeyError, ValueError, OSError):
        raise ValueError("it should be a time zone's name, such as Europe/Berlin") from None


def _bands(given: Any) -> Any:
    """Return `type4` as a mapping from each column to the edges of its bands, of which it may have none."""
    if isinstance(given, dict):
        return {name: edges or () for name, edges in given.items()}
    return dict.fromkeys(names_in(given), ()) if isinstance(given, str | list | tuple) else given


def _rising(edges: tuple[Decimal, ...]) -> tuple[Decimal, ...]:
    if any(low >= high for low, high in pairwise(edges)):
        raise ValueError("the edges of its bands should rise")
    return tuple(edge.normalize() for edge in edges)


Zone = Annotated[str, AfterValidator(_zone)]
Time = Annotated[datetime, BeforeValidator(to_time)]


# What a kind that is built on `dw.scd` can take of its options.
HISTORY_OPTIONS = ("as_of", "time_zone", "corrections", *TYPES, "type5", "type7", "open_end", "renamed_from")


class ScdOptions(LoadOptions):
    function = "scd"
    supports = ("split", "cluster", "reload_history")

    as_of: Time | None = None
    effective: str | None = None
    retracted: Literal["withdraw", "withdraw_all", "keep"] | None = None
    time_zone: Zone | None = None
    reason: str | None = None
    corrections: Names = ("correction",)
    type0: Names = ()
    type1: Names = ()
    type2: Names | None = None  # if it is given, the columns that no type names are type 1
    type3: Names = ()
    type4: Annotated[dict[str, Annotated[tuple[Decimal, ...], AfterValidator(_rising)]], BeforeValidator(_bands)] = {}  # noqa: RUF012
    type5: bool = False
    type6: Names = ()
    type7: bool = False
    open_end: Annotated[Time, AfterValidator(in_utc)] = OPEN_END
    renamed_from: str | None = None

    @model_validator(mode="after")
    def _dated_in_one_way(self) -> Self:
        for one, other in (("capture", "as_of"), ("capture", "effective"), ("interval", "as_of")):
            if getattr(self, one) and getattr(self, other):
                raise ConfigError(f"{one}= and {other}= exclude each other. Keep one.", option=(one, other))
        if self.as_of and self.effective and self.missing != "delete":
            raise ConfigError(
                'effective= dates the rows, so as_of= could only date the deletes of missing="delete". Leave it out.',
                option=("effective", "as_of", "missing"),
            )
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.withdraws and self.missing == "keep":
            raise ConfigError(
                f'retracted="{self.retracted}" takes the source to be complete, and missing="keep" does not. Keep one.',
                option=("retracted", "missing"),
            )
        for option, needed in (("type5", "type4"), ("corrections", "reason"), ("retracted", "effective")):
            if getattr(self, option) != ScdOptions.model_fields[option].default and not getattr(self, needed):
                raise ConfigError(f"{option}= needs {needed}=. Give both, or neither.", option=(option, needed))
        named = Counter(name for option in TYPES for name in {name.casefold() for name in getattr(self, option) or ()})
        if twice := [name for name, count in named.items() if count > 1]:
            raise ConfigError(f"The column {twice[0]!r} is given two types. Keep one.", value=twice[0])
        if self.open_end <= max(datetime.now(UTC).replace(tzinfo=None), self.instant or datetime.min):
            raise ConfigError(
                "open_end= must be later than today and than as_of=. Leave it out for 9999-12-31.",
                option=("open_end", "as_of"),
            )
        return self

    @property
    def withdraws(self) -> bool:
        """Whether a past change that the source no longer has is taken out of history."""
        return self.retracted in ("withdraw", "withdraw_all")

    @property
    def lasting(self) -> dict[str, Any]:
        return {name: value for name, value in super().lasting.items() if name != "renamed_from"}

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        return dict.fromkeys(("dw_valid_from", "dw_valid_to"), (self.effective,)) if self.effective else {}

    @property
    def instant(self) -> datetime | None:
        """`as_of`, in UTC."""
        return self.as_of and in_utc(self.as_of, self.time_zone)
