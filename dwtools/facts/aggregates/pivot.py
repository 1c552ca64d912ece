"""`dw.pivot`."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, suggest
from dwtools.core.sensitive import MASK, Sensitive
from dwtools.dialects import Condition, Expression, Session, TableName, Workspace, workspace_for
from dwtools.facts.aggregates.layout import LEVEL, level_of
from dwtools.facts.measures import measured, parse_measure
from dwtools.ledger.aggregates import read_aggregates
from dwtools.ledger.ledger import Ledger
from dwtools.loading.target import Target
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.sensitive import sensitive_at

Names = str | Sequence[str]
_ROW = "dw__row"
_COLUMN = "dw__column"


def pivot(cube: Table, *, rows: Names = (), columns: Names = (), values: Names | None = None) -> Any:
    """Return a cube as a pandas pivot table. Its totals, labelled "All", are the cube's own, so suit every measure.

    Args:
        cube: A table that `dw.cube` keeps.
        rows: The cube's `by` columns to list down the side. Those named neither here nor in `columns` are rolled up.
        columns: Those to list across the top.
        values: The measures to show. By default all.
    """
    if not isinstance(cube, DatabaseTable) or not cube.is_named:
        raise ConfigError('dw.pivot reads a cube, such as dw.connect("warehouse.duckdb").table("cube_visit").')
    with cube.database.session() as session, workspace_for(session) as workspace:
        table, design = _open_cube(cube, session)
        by = [group[0] for group in design["by"]]
        measures = list(design["measures"])
        down = _named(rows, by, "rows", cube.label)
        across = _named(columns, by, "columns", cube.label)
        shown = _named(() if values is None else values, measures, "values", cube.label) or measures
        if twice := [name for name in down if name in across]:
            raise ConfigError(f"{cube.label}: rows= and columns= both name {twice[0]!r}. Keep it in one.")
        cells = _read(workspace, table, by, down, across, shown)
        sensitive = _with_followers(sensitive_at(session), design)

    names_measures = len(shown) > 1 or not (values is None or isinstance(values, str))
    return _frame(_masked(cells, shown, sensitive), down, across, shown, sensitive, names_measures)


def _open_cube(cube: DatabaseTable, session: Session) -> tuple[Target, dict[str, Any]]:
    """Return a cube's table, and its design as the ledger has it."""
    name = cube.existing(session)
    assert isinstance(name, TableName)
    known = read_aggregates(Ledger.open(session), table_name=str(name))
    table = Target.open(session, name, True)
    if not known or known[0].kind != "cube" or LEVEL.name not in table.columns:
        raise ConfigError(f"{cube.label} is not a cube, so it has no totals. Make one with dw.cube.")
    return table, known[0].design


def _masked(cells: pa.Table, measures: Sequence[str], sensitive: Sensitive) -> pa.Table:
    for measure in measures:
        if measure in sensitive:
            cells = cells.set_column(cells.column_names.index(measure), measure, pa.repeat(str(MASK), len(cells)))
    return cells


def _frame(
    cells: pa.Table, down: list[str], across: list[str], shown: list[str], sensitive: Sensitive, names_measures: bool
) -> Any:
    """Arrange cells as a pandas frame. If it `names_measures`, those are headings above the `across` ones."""
    import pandas as pd

    index = _labels(cells, _ROW, down, sensitive)
    heads = _labels(cells, _COLUMN, across, sensitive)
    places = {place: i for i, place in enumerate(zip(cells[_ROW].to_pylist(), cells[_COLUMN].to_pylist(), strict=True))}
    taken = [pa.array([places.get((r, c)) for r in range(len(index))], pa.int64()) for c in range(len(heads))]
    arrays = (pd.arrays.ArrowExtensionArray(cells[name].take(some)) for name in shown for some in taken)
    frame = pd.DataFrame(dict(enumerate(arrays)))
    frame.index = _index(index, down or [None])
    if not across:
        frame.columns = pd.Index(shown)
    elif names_measures:
        frame.columns = _index([(name, *head) for name in shown for head in heads], [None, *across])
    else:
        frame.columns = _index(heads, across)
    return frame


def _with_followers(sensitive: Sensitive, design: dict[str, Any]) -> Sensitive:
    """Add the cube's columns that are made from sensitive ones, which may have been declared since its last load."""
    made_from = measured({name: parse_measure(text) for name, text in design["measures"].items()})
    made_from |= {name: (attribute or through,) for name, through, _, attribute, _ in design["by"]}
    return sensitive | [name for name, read in made_from.items() if any(column in sensitive for column in read)]


def _named(given: Names, known: Sequence[str], option: str, owner: str) -> list[str]:
    found = []
    for name in map(str, [given] if isinstance(given, str) else given or ()):
        if (spelled := find(name, known)) is None:
            what = "measure" if option == "values" else "by= column"
            raise ConfigError(f"{owner} has no {what} {name!r}, which {option}= names. {suggest(name, known)}")
        found.append(spelled)
    return list(dict.fromkeys(found))


def _read(
    workspace: Workspace, table: Target, by: list[str], down: list[str], across: list[str], shown: list[str]
) -> pa.Table:
    """Read the cells and their totals, each with the numbers of its row and its column. A total comes last."""

    def level(*names: str) -> str:
        return level_of([name for name in by if name in names])

    def among(rows: sa.FromClause, *wanted: str) -> Expression:
        return rows.c[LEVEL.name].in_(wanted)

    if lacking := [name for name in (*down, *across, *shown) if name not in table.columns]:
        raise ConfigError(
            f"{table.name} has lost its column {lacking[0]!r}. Load it again with dw.cube and full=True.", option="full"
        )
    columns = [table.columns[name] for name in (LEVEL.name, *down, *across, *shown)]
    wanted = Condition(lambda rows: among(rows, level(*down, *across), level(*down), level(*across), level()))
    rows = table.snapshot(workspace, columns, wanted)
    places = []
    for place, names, others in ((_ROW, down, across), (_COLUMN, across, down)):
        is_total = among(rows, level(*others), level())
        number = sa.func.dense_rank().over(order_by=[is_total, *(rows.c[name].nulls_last() for name in names)])
        places += [(number - 1).label(place), is_total.label(f"{place}_is_total")]
    return workspace.arrow(sa.select(*(rows.c[c.name] for c in columns), *places))


def _labels(cells: pa.Table, place: str, names: Sequence[str], sensitive: Sensitive) -> list[tuple[Any, ...]]:
    """Return the labels of the rows, or of the columns, in order."""
    parts = [cells[name].to_pylist() for name in (place, f"{place}_is_total", *names)]
    found = {number: (is_total, sensitive.row(names, values)) for number, is_total, *values in zip(*parts, strict=True)}
    real = {value for _, values in found.values() for value in values if isinstance(value, str)}
    total = _unlike("All", real)
    null = _unlike("(none)", real)
    return [
        (total, *[""] * (len(names) - 1)) if is_total else tuple(null if value is None else value for value in values)
        for _, (is_total, values) in sorted(found.items())
    ]


def _unlike(label: str, real: set[str]) -> str:
    """Return a label, in as many brackets as it takes to differ from every real value."""
    return _unlike(f"({label})", real) if label in real else label


def _index(labels: Sequence[tuple[Any, ...]], names: Sequence[str | None]) -> Any:
    """Return a pandas index. Labels keep their types, and levels their order, so pandas need not sort unlike values."""
    import pandas as pd

    parts = [pd.Index([label[i] for label in labels], dtype=object, name=name) for i, name in enumerate(names)]
    if len(parts) == 1:
        return parts[0]
    codes, levels = zip(*(part.factorize() for part in parts), strict=True)
    return pd.MultiIndex(levels=levels, codes=codes, names=names)
