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


def spellings_in(store: DimensionTables, news: sa.FromClause, conformed: Conformed) -> list[Spellings]:
    """Return the texts in the news that a column would have spelled otherwise before it was turned to text."""
    found = []
    for name, (former_type, last_key) in store.layout.turned.items():
        texts = other_spellings(conformed, news.c[name], types.parse_type(former_type))
        if store.workspace.any(texts):
            found.append(Spellings(name, last_key, texts))
    return found


def keys_to_respell(store: DimensionTables, news: sa.FromClause) -> list[sa.FromClause]:
    """Return the news that may differ from what is stored only in its spelling."""
    return [
        store.workspace.view(sa.select(news).where(news.c[own.column].in_(sa.select(own.texts.c[GIVEN]))))
        for own in store.spellings
    ]


def respelled(
    store: DimensionTables, earlier: sa.FromClause, versions: sa.FromClause, news: sa.FromClause
) -> sa.FromClause:
    """Return the earlier observations, in which those of versions that were typed have the spelling of the news."""
    for own in store.spellings:
        texts = own.texts
        first_given = func.arg_min(texts.c[GIVEN], news.c[AT]).label(GIVEN)
        of_keys = sa.select(news.c[ID], texts.c[STORED], first_given).where(news.c[own.column] == texts.c[GIVEN])
        given = store.workspace.keep(of_keys.group_by(news.c[ID], texts.c[STORED]))

        old = earlier.c[own.column]
        was_typed = sa.exists().where(
            versions.c[ID] == earlier.c[ID],
            func.coalesce(versions.c[KEY.name], 0) <= own.last_key,
            covers(versions, earlier.c[AT]),
        )
        new = sa.case((given.c[GIVEN].is_not(None) & was_typed, given.c[GIVEN]), else_=old).label(own.column)
        joined = earlier.outerjoin(given, (given.c[ID] == earlier.c[ID]) & (given.c[STORED] == old))
        columns = (new if column.name == own.column else column for column in earlier.c)
        earlier = store.workspace.keep(sa.select(*columns).select_from(joined))
    return earlier
