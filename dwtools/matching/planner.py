"""The planner of a deduplicated table, and of the four that are kept beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from dwtools.capture.window import EARLY, Window
from dwtools.core.errors import ConfigError
from dwtools.core.names import is_ours, plural
from dwtools.core.notes import Note, attention_note
from dwtools.core.types import INTEGER, Column
from dwtools.dialects import Expression, cast, same
from dwtools.ledger.positions import read_position
from dwtools.loading.auditing import stored_outcomes
from dwtools.loading.batch import FAILED, OUTCOME, STAMP, Batch
from dwtools.loading.changeset import ACTION, ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.merge import Merge
from dwtools.loading.planner import Planner
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target
from dwtools.matching import decisions
from dwtools.matching.decisions import DECISION, SIDES, Decisions, decision_columns
from dwtools.matching.ids import RETIRED, assign_ids, retired_ids
from dwtools.matching.options import CLUSTER, DedupeOptions
from dwtools.matching.records import Records
from dwtools.matching.reporting import report
from dwtools.matching.resolution import Resolution, resolve_records
from dwtools.matching.result import DedupeLoad, Deduplication
from dwtools.matching.survivorship import ID, NAME, KeyedRows, Survivorship, build_survivors
from dwtools.tables.staged import BAD_KEY, NUMBER

# Each table beside the target, and a column that shows it to be ours.
BESIDE = {"{}_clusters": CLUSTER, "{}_origins": NAME.name, "{}_retired": RETIRED.name, "{}_decisions": DECISION}
_SHEET = "reviewed"  # in the position's own state
_CLUSTERS, _ORIGINS, _RETIRED, _DECISIONS = BESIDE


@dataclass(frozen=True)
class _Planned(ChangeSet):
    found: Deduplication | None = None


@dataclass(frozen=True)
class _Stored:
    """The target and the tables beside it, as they are before the load."""

    target: Target
    beside: dict[str, Target]  # by the patterns in BESIDE
    members: sa.FromClause  # the key and the cluster of each record
    retired: sa.FromClause  # the former members of each id that is out of use


def _is_absent(batch: Batch, members: sa.FromClause) -> Expression:
    """Return whether the source now lacks a stored record. One that is held is not absent."""
    return ~sa.exists().where(same(batch.rows, members, batch.key), ~batch.rows.c[BAD_KEY])


def _with_tags(planned: _Planned, members: ChangeSet) -> _Planned:
    """Count the source's rows that failed a screen as stamped where their `members` are, so that they get events."""
    good = planned.batch.good
    rows = members.batch.rows
    if FAILED not in good.c:
        return planned
    is_stamped = sa.exists().where(same(rows, good, planned.batch.key), rows.c[NUMBER].in_(members.stamped))
    tagged = sa.select(good.c[NUMBER], sa.true(), sa.literal("retag")).where(good.c[FAILED].is_not(None), is_stamped)
    own = sa.select(*(planned.touched.c[name] for name in (NUMBER, EARLY, ACTION)))
    return replace(planned, touched=planned.batch.workspace.keep(sa.union_all(own, tagged)))


class DedupePlanner(Planner):
    options: DedupeOptions

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.options = self.options.model_copy(update={"cursor": False})
        self._found: Resolution | None = None  # a repair plans twice from the same rows

    def target(self) -> Target:
        """Return the table, with its source's key columns, which are stored in the clusters table."""
        target = self.attempt.target()
        columns = self._beside(target, _CLUSTERS).columns
        keys = {name: column for name, column in columns.items() if name != CLUSTER and not is_ours(name)}
        return replace(target, elsewhere=keys if target.rows else {})

    def _beside(self, target: Target, pattern: str) -> Target:
        """Return one of the tables beside the target. Refuse it if it is someone else's."""
        table = target.beside(pattern)
        position = read_position(self.attempt.ledger, self.attempt.entry.table_name)
        was_deduped = position is not None and position.owner.kind == self.options.function
        if table.columns and not (BESIDE[pattern] in table.columns and (was_deduped or not table.rows)):
            raise ConfigError(f"{target.name} needs the name {table.name}, which is taken. Rename one of the two.")
        return table

    def links(self, extract: ExtractPlan) -> dict[str, tuple[str, str]]:
        pairs = ((name + side, name) for name in extract.key for side in SIDES)
        return {own: (self.attempt.entry.table_name, name) for own, name in pairs if own not in extract.source_types}

    def plan(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        """Cluster the records, build the survivors, and plan the changes to all five tables."""
        beside = {pattern: self._beside(target, pattern) for pattern in BESIDE}
        found = self._resolve(batch, beside[_DECISIONS])
        stored = self._read_stored(target, beside, batch.key)
        ids = assign_ids(found, stored.members, stored.retired, self._highest_id(stored))
        built = build_survivors(found, ids, self.options)
        wanted = self._with_staying_rows(built, batch, stored, deletes)
        result = report(found, built, self.source, conformed.sensitive, self.options.source_column)
        planned = self._plan_survivors(wanted.survivors, batch, stored, deletes, result)
        return self._plan_beside(planned, wanted, found, stored)

    def _resolve(self, batch: Batch, table: Target) -> Resolution:
        """Find which records are one entity, given the decisions in `table` and in any review sheet."""
        if self._found is None:
            records = Records.of(self.workspace, self.source.label, batch.good, batch.columns, batch.key)
            self._found = resolve_records(records, self.options, self._read_decisions(records, table))
        return self._found

    def _read_decisions(self, records: Records, table: Target) -> Decisions:
        stored = self.workspace.fetch(sa.select(self._stored(table, decision_columns(records.key))))
        earlier = {decisions.pair_of(pair, records.key): word for *pair, word in stored}
        sheet = self.options.reviewed
        if sheet is None or self.verification or decisions.is_gone(sheet):
            return earlier
        return decisions.merge_decisions(earlier, decisions.read_sheet(sheet, records.key, records.key_widths()))

    def _read_stored(self, target: Target, beside: dict[str, Target], key: Sequence[Column]) -> _Stored:
        members = self._stored(beside[_CLUSTERS], [*key, ID])
        retired = self._stored(beside[_RETIRED], [RETIRED, *key])
        return _Stored(target, beside, members, retired)

    def _highest_id(self, stored: _Stored) -> int:
        """Return the highest cluster id that was ever given."""
        survivors = self._stored(stored.target, [Column(self.options.cluster, INTEGER)])
        ids = (stored.members.c[CLUSTER], stored.retired.c[RETIRED.name], survivors.c[self.options.cluster])
        return max(self.workspace.scalar(sa.select(sa.func.max(id))) or 0 for id in ids)

    def _with_staying_rows(self, built: Survivorship, batch: Batch, stored: _Stored, deletes: bool) -> Survivorship:
        """Add the stored rows that stay although the batch has no good row for them.

        A record that is held, or absent and kept, stays in its cluster. A cluster with no other records stays as it is.
        """
        members = stored.members
        is_not_given = ~sa.exists().where(same(batch.good, members, batch.key))
        is_kept = ~_is_absent(batch, members) if deletes else sa.true()
        clusters = self._with_stored(built.clusters, members, is_not_given, is_kept)
        if not self.workspace.any(members, is_not_given, is_kept):
            return replace(built, clusters=clusters)
        frozen = sa.except_(sa.select(clusters.rows.c[CLUSTER]), sa.select(built.clusters.rows.c[CLUSTER]))
        survivors = self._stored(stored.target, built.survivors.columns)
        origins = self._stored(stored.beside[_ORIGINS], built.origins.columns)
        return replace(
            built,
            clusters=clusters,
            survivors=self._with_stored(built.survivors, survivors, survivors.c[self.options.cluster].in_(frozen)),
            origins=self._with_stored(built.origins, origins, origins.c[CLUSTER].in_(frozen)),
        )

    def _plan_survivors(
        self, survivors: KeyedRows, batch: Batch, stored: _Stored, deletes: bool, result: Deduplication
    ) -> _Planned:
        """Plan the target's own changes. The delete guard counts records, so that a merge of clusters is no loss."""
        own = self._merge(survivors, stored.target)
        absent = self.workspace.count(stored.members, _is_absent(batch, stored.members))
        gained = 0
        if absent:
            gained = self.workspace.count(batch.good, ~sa.exists().where(same(stored.members, batch.good, batch.key)))
        lost = absent if deletes else 0
        return replace(
            _Planned(**vars(own), found=result),
            batch=batch,
            made=own.batch,
            absent=absent,
            members=(stored.beside[_CLUSTERS].rows, gained, lost),
            notes=self._notes(result),
        )

    def _plan_beside(self, planned: _Planned, wanted: Survivorship, found: Resolution, stored: _Stored) -> _Planned:
        """Add the changes to the four tables beside the target. In a verification, those are differences too."""
        batch = planned.batch
        columns = decision_columns(batch.key)
        by_table = {
            _CLUSTERS: wanted.clusters,
            _ORIGINS: wanted.origins,
            _RETIRED: retired_ids(stored.members, stored.retired, wanted.clusters.rows, batch.key),
            _DECISIONS: KeyedRows(found.decided, columns, len(columns) - 1),
        }
        target_differs = bool(planned.changes)
        for pattern, rows in by_table.items():
            table = stored.beside[pattern]
            merge = self._merge(rows, table, batch if pattern == _CLUSTERS else None)
            planned = planned.then(merge.changes, merge.needs)
            if pattern == _CLUSTERS:
                planned = _with_tags(planned, merge)
            count = sum(change.expected or 0 for change in merge.changes)
            if self.verification and count:
                planned = planned.then([], notes=[Note(f"In {table.name}, {plural(count, 'row')} differed.")])
                if not target_differs:
                    planned = planned.counting_updates(count)
        return planned

    def _notes(self, result: Deduplication) -> tuple[Note, ...]:
        if self.verification:
            return ()
        notes = [Note(text) for text in result.notes]
        if decisions.is_gone(self.options.reviewed):
            notes.append(self._note_on_missing_sheet())
        if not result.ok:
            waiting = plural(result.doubtful.count(), "doubtful pair")
            notes.append(Note(f"{waiting}. The result's export_review writes the sheet.", "review"))
        return tuple(notes)

    def _note_on_missing_sheet(self) -> Note:
        """Return what to say of a review sheet that is not there. Unless it was the last one read, it is misnamed."""
        missing = f"There is no {self.options.reviewed}"
        if self._last_sheet() == self.options.reviewed:
            return Note(f"{missing}, so only earlier decisions apply.")
        return attention_note(f"{missing}, and no load has read it. Correct the path in reviewed, or take it out.")

    def _last_sheet(self) -> str:
        """Return the name of the last review sheet that a load read, or "" if none did."""
        position = read_position(self.attempt.ledger, self.attempt.entry.table_name)
        own = position.state.planner_state if position else {_SHEET: ""}
        if _SHEET in own:
            return str(own[_SHEET])
        # In a position that has no name, decisions are the only sign that a sheet was read.
        has_decisions = self._found and self._found.decisions
        return self.options.reviewed if has_decisions and isinstance(self.options.reviewed, str) else ""

    @property
    def memory(self) -> dict[str, Any]:
        sheet = self.options.reviewed
        was_read = isinstance(sheet, str) and not self.verification and not decisions.is_gone(sheet)
        return {_SHEET: sheet if was_read else self._last_sheet()}

    def _stored(self, table: Target, columns: list[Column]) -> sa.FromClause:
        rows = table.snapshot(self.workspace, columns, None)
        return self.workspace.view(sa.select(*(cast(rows.c[c.name], c.type).label(c.name) for c in columns)))

    def _with_stored(self, built: KeyedRows, stored: sa.FromClause, *where: Expression) -> KeyedRows:
        """Return the rows along with the stored rows that meet some conditions, each of their keys once."""
        names = [column.name for column in built.columns]
        keys = [stored.c[name] for name in names[: built.key]]
        copy = sa.func.row_number().over(partition_by=keys, order_by=list(stored.c)).label("dw__copy")
        kept = sa.select(*(stored.c[name] for name in names), copy).where(*where).subquery("kept")
        once = sa.select(*(kept.c[name] for name in names)).where(kept.c.dw__copy == 1)
        new = sa.select(*(built.rows.c[name] for name in names))
        return replace(built, rows=self.workspace.keep(sa.union_all(new, once)))

    def _merge(self, wanted: KeyedRows, table: Target, source: Batch | None = None) -> ChangeSet:
        """Plan the changes that make a table hold the `wanted` rows.

        Rows that each stand for one of the `source`'s take its audit key, which names the screens that it failed.
        """
        workspace = self.workspace
        entry = self.attempt.entry
        batch = Batch.of(workspace, wanted.in_order, wanted.columns, wanted.columns[: wanted.key])
        if source and STAMP in source.good.c:
            good = source.good
            stamp = sa.func.coalesce(good.c[STAMP], entry.load_id).label(STAMP)
            joined = batch.rows.outerjoin(good, same(batch.rows, good, batch.key))
            batch = replace(
                batch, rows=workspace.keep(sa.select(batch.rows, good.c[OUTCOME], stamp).select_from(joined))
            )
        merge = Merge(batch, table, Window("full"), None, True, (), entry.load_id)
        if source and not self.verification:
            outcomes = stored_outcomes(workspace, self.attempt.ledger, entry.table_name)
            merge = replace(merge, retags=True, outcomes=outcomes)
        return merge.plan()

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        assert isinstance(planned, _Planned)
        assert planned.found
        return DedupeLoad(**vars(loaded), found=planned.found)
