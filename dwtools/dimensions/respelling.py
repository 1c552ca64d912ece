"""Keeping a column that is turned to text from starting false versions.

Its stored values are then spelled as dwtools spells them, such as 1.50 where a file has 1.5. When the source gives such
a value again, the stored one takes the source's spelling.
"""

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Raw, as_text
from dwtools.dimensions.layout import KEY, covers
from dwtools.dimensions.observations import AT, ID
from dwtools.dimensions.store import Spellings, Store
from dwtools.loading.intake import Intake
from dwtools.tables.conversion.rows import convert
from dwtools.tables.conversion.text import Habits
from dwtools.tables.staged import NUMBER, Staged

_GIVEN = "dw__given"
_STORED = "dw__stored"


def spellings_in(store: Store, news: sa.FromClause, intake: Intake) -> list[Spellings]:
    """Return the texts in the news that a column would have spelled otherwise before it was turned to text."""
    found = []
    for name, (former_type, last_key) in store.layout.turned.items():
        texts = _read_as(store, news.c[name], types.parse_type(former_type), intake)
        if store.workspace.any(texts):
            found.append(Spellings(name, last_key, texts))
    return found


def _read_as(store: Store, text: Expression, type: types.Type, intake: Intake) -> sa.FromClause:
    """Return each distinct text beside its value's spelling in a type, where the two differ."""
    workspace = store.workspace
    texts = workspace.keep(sa.select(text.label("t0")).where(text.is_not(None)).distinct(), numbered=True)
    raw = Raw(workspace.view(sa.select(texts.c.t0, texts.c.rowid)), (Column(_STORED, types.UNKNOWN),))
    # Values are read as earlier files' were. If none of those showed a habit, no stored value depends on it.
    habits = Habits(intake.habits.date_order or "dmy", intake.habits.decimal or ".")
    staged = Staged(workspace, intake.staged.label, raw, replace(intake.staged.spelling, given=habits))
    typed = convert(staged, declared={_STORED: type}).rows
    stored = as_text(typed.c[_STORED], type)
    select = sa.select(texts.c.t0.label(_GIVEN), stored.label(_STORED))
    return workspace.keep(select.where(typed.c[NUMBER] == texts.c.rowid, stored != texts.c.t0))


def keys_to_respell(store: Store, news: sa.FromClause) -> list[sa.FromClause]:
    """Return the news that may differ from what is stored only in its spelling."""
    return [
        store.workspace.view(sa.select(news).where(news.c[own.column].in_(sa.select(own.texts.c[_GIVEN]))))
        for own in store.spellings
    ]


def respelled(store: Store, earlier: sa.FromClause, versions: sa.FromClause, news: sa.FromClause) -> sa.FromClause:
    """Return the earlier observations, in which those of versions that were typed have the spelling of the news."""
    for own in store.spellings:
        texts = own.texts
        first_given = func.arg_min(texts.c[_GIVEN], news.c[AT]).label(_GIVEN)
        of_keys = sa.select(news.c[ID], texts.c[_STORED], first_given).where(news.c[own.column] == texts.c[_GIVEN])
        given = store.workspace.keep(of_keys.group_by(news.c[ID], texts.c[_STORED]))

        old = earlier.c[own.column]
        was_typed = sa.exists().where(
            versions.c[ID] == earlier.c[ID],
            func.coalesce(versions.c[KEY.name], 0) <= own.last_key,
            covers(versions, earlier.c[AT]),
        )
        new = sa.case((given.c[_GIVEN].is_not(None) & was_typed, given.c[_GIVEN]), else_=old).label(own.column)
        joined = earlier.outerjoin(given, (given.c[ID] == earlier.c[ID]) & (given.c[_STORED] == old))
        columns = (new if column.name == own.column else column for column in earlier.c)
        earlier = store.workspace.keep(sa.select(*columns).select_from(joined))
    return earlier
