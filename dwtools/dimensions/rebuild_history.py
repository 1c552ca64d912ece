"""Working out some keys' histories afresh: recall their observations, add the news, and store what differs."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from dwtools.dialects import Workspace, same
from dwtools.dimensions import observation_store
from dwtools.dimensions.history import History, together
from dwtools.dimensions.layout import FROM, MINI, TO, covers
from dwtools.dimensions.mini import plan_mini
from dwtools.dimensions.observations import AT, CORRECTION, ID, KIND, MOVED_TO, is_live
from dwtools.dimensions.recall import recall_keys
from dwtools.dimensions.tables import SEEN, DimensionTables
from dwtools.dimensions.version_changes import fates, is_spliced, revise, with_keys
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.batch import replacing
from dwtools.loading.changeset import Change, Need, rewrite


@dataclass(frozen=True)
class Reworked:
    changes: list[Change]
    needs: list[Need]
    touched: sa.FromClause
    stored: sa.FromClause  # the keys' versions before
    versions: sa.FromClause  # and after
    restated: bool

    def turnover(self, store: DimensionTables, instant: Any) -> tuple[int, int]:
        """How many keys become live at an instant, and how many cease to be."""

        def only_in(rows: sa.FromClause, others: sa.FromClause) -> int:
            is_in_both = sa.exists().where(others.c[ID] == rows.c[ID], covers(others, instant))
            return store.workspace.count(rows, covers(rows, instant), ~is_in_both)

        return only_in(self.versions, self.stored), only_in(self.stored, self.versions)


def rework(
    store: DimensionTables,
    keys: sa.FromClause,
    news: sa.FromClause,
    after: Dimension,
    load_id: int,
    ties: History.Ties,
    withdrawn: sa.FromClause | None,
    moves: sa.FromClause | None,
) -> Reworked:
    workspace = store.workspace
    layout = store.layout
    key = store.layout.key
    now = after.settled_at
    assert now is not None
    recalled = recall_keys(store, keys, news, after.snapshots)
    near = recalled.near
    stored = recalled.versions
    seen = recalled.seen
    news = recalled.news
    earlier = recalled.earlier
    if withdrawn is not None:
        gone = workspace.keep(sa.select(withdrawn, keys.c[ID]).where(same(withdrawn, keys, key)))
        earlier = workspace.view(sa.select(earlier).where(~sa.exists().where(same(gone, earlier, (ID, AT)))))
    periods = stored
    if moves is not None:
        moved = workspace.keep(sa.select(moves, keys.c[ID]).where(same(moves, keys, key)))
        earlier = _redated(workspace, earlier, AT, moved)
        periods = _redated(workspace, _redated(workspace, stored, FROM.name, moved), TO.name, moved)
    if ties.one_row_an_instant:
        is_other_kind = (news.c[KIND] == CORRECTION) != (earlier.c[KIND] == CORRECTION)
        is_replaced = sa.exists().where(same(news, earlier, (ID, AT)), is_live(news.c[KIND]), is_other_kind)
        earlier = workspace.view(sa.select(earlier).where(~is_replaced))
    history = History.of(workspace, layout, workspace.keep(together(earlier, news)), now, ties)

    versions = history.versions()
    mini = plan_mini(store, history, keys, near) if layout.of("type4") else None
    if mini:
        joined = versions.outerjoin(mini.present, mini.present.c[ID] == versions.c[ID])
        versions = workspace.view(sa.select(versions, mini.present.c[MINI.name]).select_from(joined))
    versions = with_keys(store, versions, periods, keys, after.last_key, now)
    revision = revise(store, versions, stored, load_id)
    changed = workspace.keep(sa.union(revision.changed, *([mini.changed] if mini else [])))

    kept = observation_store.memorise(store, history, versions, after.snapshots, after.masks)
    keyed = sa.select(*(keys.c[c.name] for c in key), *(kept.c[c.name] for c in SEEN)).where(keys.c[ID] == kept.c[ID])
    kept = workspace.view(keyed)
    remembering = rewrite(workspace, store.seen.name, seen, kept, [*key, *SEEN], len(key) + 2)
    needs = [Need(store.seen, [*key, *SEEN], kept, [[*key, SEEN[0]]])] if remembering else []
    return Reworked(
        [*revision.changes, *remembering, *(mini.changes if mini else [])],
        [*needs, *(mini.needs if mini else [])],
        fates(history, stored, changed),
        stored,
        versions,
        revision.overwrites or is_spliced(history, changed),
    )


def _redated(workspace: Workspace, rows: sa.FromClause, time: str, moves: sa.FromClause) -> sa.FromClause:
    is_moved = (moves.c[ID] == rows.c[ID]) & (moves.c[AT] == rows.c[time])
    select = replacing(rows, time, sa.func.coalesce(moves.c[MOVED_TO], rows.c[time]))
    return workspace.view(select.select_from(rows.outerjoin(moves, is_moved)))
