"""A publisher's release, under the repository's own column names."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, resolve
from dwtools.core.types import TEXT, Column
from dwtools.dialects import Expression, Raw, Workspace, cast
from dwtools.dimensions.snapshot_date import date_in, dropped_date
from dwtools.loading.options import LoadOptions
from dwtools.quality.codes import DISPLAY, PARENT, SOURCE_CODE, SYSTEM_CODE, TARGET_CODE
from dwtools.tables import File, Table
from dwtools.tables.staged import REASON, Staged
from dwtools.tables.table import Reading, Reshaped, check_names
from dwtools.terminology.options import PREFIX, MapOptions, SystemOptions


def as_release(source: Table, options: LoadOptions, is_dropped: bool) -> tuple[Table, LoadOptions]:
    """Return the source as the repository stores it, and the options with its date."""
    assert isinstance(options, SystemOptions | MapOptions)
    release = _System(source, options) if isinstance(options, SystemOptions) else _Map(source, options)
    as_of = options.as_of
    if is_dropped:
        as_of = dropped_date(source.label, options, roughly=True)
    elif isinstance(source, File):
        as_of = as_of or date_in(source.label, roughly=True)
    return release, options.model_copy(update={"as_of": as_of, "types": {}})


class _Release(Reshaped):
    """A source whose code columns get the repository's names, and are read as text."""

    def __init__(self, source: Table, options: LoadOptions) -> None:
        super().__init__(source)
        self._given = options.types

    @abstractmethod
    def _reshape(self, staged: Staged) -> tuple[dict[str, Expression], list[str]]:
        """Return the repository's own columns, of which the first may not be blank, and the others to keep."""

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with self.source.open(workspace) as reading:
            check_names(self.label, reading.names)
            staged = reading.stage({name: name for name in reading.names})
        own, kept = self._reshape(staged)
        if twins := [name for name in kept if name.lower() in own]:
            raise ConfigError(
                f"{self.label} has a column {twins[0]!r} beside the one that is stored under that name. Rename it.",
                value=twins[0],
            )
        places = [staged.names.index(name) for name in kept]
        columns = (*(Column(name, TEXT) for name in own), *(staged.raw.columns[i] for i in places))
        declared = self.source.declared(staged.names, self._given)
        self.types = {name: type for name, type in declared.items() if name in kept}
        raw = Raw(workspace.keep(_select_reshaped(staged, own, places)), columns, staged.raw.zero_dates)
        yield Reading.of(replace(staged, raw=raw, declared=self.types))

    def _text(self, staged: Staged, name: str | None) -> Expression:
        return staged.text(staged.names.index(name)) if name else cast(sa.null(), TEXT)

    def _code(self, staged: Staged, name: str | None) -> Expression:
        return func.nullif(func.trim(self._text(staged, name)), "")


def _select_reshaped(staged: Staged, own: dict[str, Expression], places: list[int]) -> sa.Select[Any]:
    """Select a raw table with the repository's `own` columns, and then the staged ones at some places.

    A raw column has a typed part and a text part, named `v` and `t` with its position.
    """
    columns: list[Expression] = [cast(value, TEXT).label(f"v{i}") for i, value in enumerate(own.values())]
    for new, old in enumerate(places, len(own)):
        for part in "vt":
            if (value := staged.part(f"{part}{old}")) is not None:
                columns.append(value.label(f"{part}{new}"))
    working = (column for column in staged.raw.table.c if column.name[0] not in "vt" and column.name != REASON)
    name, code = next(iter(own.items()))
    reason = func.coalesce(staged.detail(REASON, TEXT), sa.case((code.is_(None), f"The row has no {name}.")))
    return sa.select(*columns, *working, reason.label(REASON))


class _System(_Release):
    """A release of a code system."""

    def __init__(self, source: Table, options: SystemOptions) -> None:
        super().__init__(source, options)
        self.options = options

    def _reshape(self, staged: Staged) -> tuple[dict[str, Expression], list[str]]:
        def column(option: str, name: str | None) -> str | None:
            return resolve(name, staged.names, option, self.label) if name else find(option, staged.names)

        options = self.options
        code = column(SYSTEM_CODE, options.code)
        display = column(DISPLAY, options.display)
        parent = None if options.parent == PREFIX else column(PARENT, options.parent)
        own = {SYSTEM_CODE: self._code(staged, code), DISPLAY: self._text(staged, display)}
        own[PARENT] = _prefix(staged, own[SYSTEM_CODE]) if options.parent == PREFIX else self._code(staged, parent)
        return own, [name for name in staged.names if name not in (code, display, parent)]


def _prefix(staged: Staged, code: Expression) -> Expression:
    """Return the longest other code of the release with which `code` starts."""
    codes = staged.workspace.keep(sa.select(code.label("code")).distinct())
    starts = sa.select(codes.c.code, func.unnest(func.range(1, func.length(codes.c.code))).label("size")).subquery()
    known = codes.alias("known")
    parents = staged.workspace.keep(
        sa.select(starts.c.code, func.max(known.c.code).label("parent"))
        .where(known.c.code == func.left(starts.c.code, starts.c.size))
        .group_by(starts.c.code)
    )
    return sa.select(parents.c.parent).where(parents.c.code == code).correlate(staged.raw.table).scalar_subquery()


class _Map(_Release):
    """A release of a map. Only the pairs are kept, since a publisher may list one twice, with different flags."""

    def __init__(self, source: Table, options: MapOptions) -> None:
        super().__init__(source, options)
        self.options = options

    def _reshape(self, staged: Staged) -> tuple[dict[str, Expression], list[str]]:
        source, target = (
            self._code(staged, resolve(getattr(self.options, option), staged.names, option, self.label))
            for option in (SOURCE_CODE, TARGET_CODE)
        )
        if nothing := [code.upper() for code in self.options.no_code]:
            target = sa.case((func.upper(target).not_in(nothing), target))
        return {SOURCE_CODE: source, TARGET_CODE: target}, []
