"""Keeping a column that is turned to text from starting false versions.

When the source gives a stored value again in another spelling, the stored one takes the source's.
"""

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.dimensions.layout import KEY, covers
from dwtools.dimensions.observations import AT, ID
from dwtools.dimensions.tables import DimensionTables, Spellings
from dwtools.loading.conformed import Conformed
from dwtools.loading.text_conversion import GIVEN, STORED, other_spellings


def spellings_in(tables: DimensionTables, incoming: sa.FromClause, conformed: Conformed) -> list[Spellings]:
    """Return the incoming texts that a column would have spelled otherwise before it was turned to text."""
    found = []
    for name, (former_type, last_key) in tables.layout.turned.items():
        texts = other_spellings(conformed, incoming.c[name], types.parse_type(former_type))
        if tables.workspace.any(texts):
            found.append(Spellings(name, last_key, texts))
    return found


def keys_to_respell(tables: DimensionTables, incoming: sa.FromClause) -> list[sa.FromClause]:
    """Return the incoming observations that may differ from what is stored only in their spelling."""
    return [
        tables.workspace.view(sa.select(incoming).where(incoming.c[own.column].in_(sa.select(own.texts.c[GIVEN]))))
        for own in tables.spellings
    ]


def respelled(
    tables: DimensionTables, earlier: sa.FromClause, versions: sa.FromClause, incoming: sa.FromClause
) -> sa.FromClause:
    """Return the earlier observations, in which those of typed versions take the incoming spelling."""
    for own in tables.spellings:
        texts = own.texts
        first_given = func.arg_min(texts.c[GIVEN], incoming.c[AT]).label(GIVEN)
        of_keys = sa.select(incoming.c[ID], texts.c[STORED], first_given).where(
            incoming.c[own.column] == texts.c[GIVEN]
        )
        given = tables.workspace.keep(of_keys.group_by(incoming.c[ID], texts.c[STORED]))

        old = earlier.c[own.column]
        was_typed = sa.exists().where(
            versions.c[ID] == earlier.c[ID],
            func.coalesce(versions.c[KEY.name], 0) <= own.last_key,
            covers(versions, earlier.c[AT]),
        )
        new = sa.case((given.c[GIVEN].is_not(None) & was_typed, given.c[GIVEN]), else_=old).label(own.column)
        joined = earlier.outerjoin(given, (given.c[ID] == earlier.c[ID]) & (given.c[STORED] == old))
        columns = (new if column.name == own.column else column for column in earlier.c)
        earlier = tables.workspace.keep(sa.select(*columns).select_from(joined))
    return earlier
