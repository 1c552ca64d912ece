"""The options of a load, in Python and in the plan alike.

Options come in groups, and each kind of load lists in `takes` those that a user may give it. The steps of a load can
read any option whatever the kind, since one that a kind does not take stays at that kind's default.
"""

from datetime import timedelta
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from dwtools.capture.cursor import to_point
from dwtools.capture.debezium.settings import read_settings
from dwtools.config.options import Names, to_span
from dwtools.core.address import Address
from dwtools.core.errors import ConfigError
from dwtools.dialects import Point
from dwtools.quality.codes import Coding
from dwtools.quality.screens import Screen, read_screens
from dwtools.tables import DatabaseTable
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


def _spec(screen: Screen, warehouse: Address) -> dict[str, Any]:
    """Return a screen as it is remembered. A later verification must find a reference's parent by name."""
    if (parent := screen.parent) is None:
        return screen.spec
    if not (isinstance(parent, DatabaseTable) and parent.is_named and parent.database.address.place == warehouse.place):
        raise ConfigError(
            f"In a load, the screen {screen.id} can refer only to a table of the warehouse. Load it there."
        )
    return screen.spec | {"to": str(parent.relation)}


EVERY_KIND = (
    "full",
    "adopt",
    "dry_run",
    "max_delete",
    "sensitive",
    "gone",
    "repeats",
    "unresolved_codes",
    "unresolved_references",
)
FILE_OPTIONS = tuple(name for name in FileOptions.model_fields if name != "types")
DATABASE_OPTIONS = ("split", "row_security")
# For a kind that reads a user's own file or table.
SOURCE_OPTIONS = (*FILE_OPTIONS, *DATABASE_OPTIONS, "types", "hashed")
CHANGE_CAPTURE_OPTIONS = ("cursor", "lookback", "capture", "connector", "deleted", "interval")
QUALITY_OPTIONS = ("screens", "codes", "corrected")


# "reload_rows" and "reload_history" say how a drop folder's file that changed after its load can be loaded again.
Feature = Literal["split", "repeats", "cluster", "reload_rows", "reload_history"]


class LoadOptions(FileOptions):
    function: ClassVar[str] = "load"  # also its `kind` in a plan, and the owner that the ledger records
    takes: ClassVar[tuple[str, ...]] = (
        *SOURCE_OPTIONS,
        *CHANGE_CAPTURE_OPTIONS,
        *QUALITY_OPTIONS,
        "key",
        "missing",
        "rename",
        "unnest",
    )
    # What only some kinds can do. A kind that does not say has none of them, whichever it is derived from.
    supports: ClassVar[tuple[Feature, ...]] = ("split", "repeats", "cluster", "reload_rows")
    can_keep_missing: ClassVar[bool] = True  # false for a kind that is worked out from its whole source

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if "function" in vars(cls) and "supports" not in vars(cls):
            cls.supports = ()

    key: Names | None = None
    cursor: Literal[False] | str | None = None
    lookback: Annotated[timedelta | Decimal, PlainValidator(to_span)] | None = None
    capture: Literal["audit", "log", "debezium"] | None = None
    connector: (
        Annotated[dict[str, str], BeforeValidator(read_settings, json_schema_input_type=str | dict[str, Any])] | None
    ) = None
    deleted: str | None = None
    missing: Literal["delete", "keep"] | None = None
    repeats: Literal["new", "same"] | None = None
    unnest: str | None = None
    rename: dict[str, str] = {}  # noqa: RUF012
    gone: Names = ()
    max_delete: Annotated[float, BeforeValidator(_fraction), Field(ge=0, le=1)] = 0.5
    screens: Annotated[tuple[Screen, ...], PlainValidator(read_screens)] = ()
    codes: dict[str, Coding] = {}  # noqa: RUF012
    row_security: Literal["accept"] | None = None
    corrected: Path | None = None
    split: Annotated[int, Field(ge=1, le=1000)] = 1
    sensitive: Names = ()
    hashed: Names = ()
    full: bool = False
    interval: Annotated[tuple[Point, Point], PlainValidator(_interval)] | None = None
    adopt: bool = False
    dry_run: bool = False
    unresolved_codes: Literal["reject", "nav"] = "reject"
    unresolved_references: Literal["reject", "nav"] = "reject"

    @classmethod
    @cache
    def accepted(cls) -> frozenset[str]:
        """Return the options that a user may give: those that the kind takes, and those that it adds itself."""
        declaring = next(base for base in cls.__mro__ if "takes" in vars(base))
        parent: Any = LoadOptions if declaring is LoadOptions else declaring.__base__
        added = cls.model_fields.keys() - parent.model_fields.keys()
        return frozenset((*EVERY_KIND, *cls.takes, *added))

    @model_validator(mode="after")
    def _only_accepted(self) -> Self:
        for name in sorted(self.model_fields_set - self.accepted()):
            default = type(self).model_fields[name].default
            if getattr(self, name) not in (None, False, default):
                raise ConfigError(f"{name}= does not apply to this kind of table. Leave it out.", option=name)
        return self

    @model_validator(mode="after")
    def _one_mode(self) -> Self:
        if self.connector and self.capture != "debezium":
            raise ConfigError(
                'connector= is for capture="debezium". Set that, or leave it out.', option=("connector", "capture")
            )
        if self.unnest and self.function != "load":
            raise ConfigError(
                "unnest= is for a plain load. Load the child table first, and read that.", option="unnest"
            )
        if self.full and self.interval:
            raise ConfigError("full= and interval= exclude each other. Keep one.", option=("full", "interval"))
        for name in ("cursor", "lookback", "interval", "deleted", "missing", "row_security"):
            if self.capture and getattr(self, name):
                raise ConfigError(
                    f'With capture="{self.capture}", {name}= does not apply. Leave it out.', option=("capture", name)
                )
        return self

    @property
    def reads(self) -> tuple[str, ...]:
        """The tables beside its target, other than its source, that must be loaded first."""
        return tuple(name for coding in self.codes.values() for name in (coding.system, coding.map) if name)

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        """The columns that it computes, each with its inputs. One with a sensitive input is masked too."""
        return {}

    def source_name(self, name: str) -> str:
        """Return what the source calls a column, given the name under which it is stored."""
        return next((old for old, new in self.rename.items() if new.casefold() == name.casefold()), name)

    @property
    def lasting(self) -> dict[str, Any]:
        """The options of this kind of load that describe its table, and not just one load of it, as JSON."""
        kind: Any = next(cls for cls in type(self).__mro__ if "function" in vars(cls))  # a plan's entry adds more
        own = set(kind.model_fields) - set(LoadOptions.model_fields) - {"as_of"}
        return self.model_dump(mode="json", include=own, exclude_defaults=True)

    def for_quality(self, warehouse: Address) -> dict[str, Any]:
        """Return the options that say which rows are good, as they are remembered."""
        given = self.model_dump(
            mode="json", include={"codes", "unresolved_codes", "unresolved_references"}, exclude_defaults=True
        )
        if self.screens:
            given["screens"] = [_spec(screen, warehouse) for screen in self.screens]
        return given

    @property
    def for_file(self) -> dict[str, Any]:
        """The options that were given on how to read a file."""
        return {name: getattr(self, name) for name in self.model_fields_set & set(FileOptions.model_fields) - {"types"}}
