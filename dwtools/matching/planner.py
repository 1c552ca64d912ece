"""The planner of a deduplicated table, and of the four that are kept beside it."""

from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from dwtools.capture.window import EARLY, Window
from dwtools.core.errors import ConfigError
from dwtools.core.names import is_ours, plural
from dwtools.core.notes import Note
from dwtools.core.types import INTEGER, TEXT, Column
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
from dwtools.matching.decisions import DECISION, SIDES, Decisions, pair_columns
from dwtools.matching.ids import RETIRED, assign, retire
from dwtools.matching.options import CLUSTER, DedupeOptions
from dwtools.matching.records import Records
from dwtools.matching.reporting import report
from dwtools.matching.resolution import Resolution, resolve_records
from dwtools.matching.result import DedupeLoad, Deduplication
from dwtools.matching.survivorship import ID, NAME, Made, survive
from dwtools.tables.staged import BAD_KEY, NUMBER

# Each table beside the target, and a column that shows it to be ours.
BESIDE = {"{}_clusters": CLUSTER, "{}_origins": NAME.name, "{}_retired": RETIRED.name, "{}_decisions": DECISION}
_CLUSTERS, _ORIGINS, _RETIRED, _DECISIONS = BESIDE


@dataclass(frozen=True)
class _Planned(ChangeSet):
    found: Deduplication | None = None


def _with_tags(planned: _Planned, members: ChangeSet) -> _Planned:
    """The source's rows that failed a screen count as stamped where their `members` are, and so get their events."""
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
        target = self.attempt.target()
        columns = self._beside(target, _CLUSTERS).columns
        keys = {n: c for n, c in columns.items() if n != CLUSTER} if target.rows else {}
        return replace(target, elsewhere={n: c for n, c in keys.items() if not is_ours(n)})

    def _beside(self, target: Target, pattern: str) -> Target:
        table = target.beside(pattern)
        position = read_position(self.attempt.ledger, self.attempt.entry.table_name)
        is_ours = position is not None and position.owner.kind == self.options.function
        if table.columns and not (BESIDE[pattern] in table.columns and (is_ours or not table.rows)):
            raise ConfigError(f"{target.name} needs the name {table.name}, which is taken. Rename one of the two.")
        return table

    def links(self, extract: ExtractPlan) -> dict[str, tuple[str, str]]:
        pairs = ((name + side, name) for name in extract.key for side in SIDES)
        return {own: (self.attempt.entry.table_name, name) for own, name in pairs if own not in extract.source_types}

    def plan(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        workspace = self.workspace
        key = batch.key
        options = self.options
        tables = {pattern: self._beside(target, pattern) for pattern in BESIDE}
        found = self._found = self._found or self._resolve(batch, tables[_DECISIONS])
        stored = self._stored(tables[_CLUSTERS], [*key, ID])
        retired = self._stored(tables[_RETIRED], [RETIRED, *key])
        given = (
            stored.c[CLUSTER],
            retired.c[RETIRED.name],
            *self._stored(target, [Column(options.cluster, INTEGER)]).c,
        )
        highest = max(workspace.scalar(sa.select(sa.func.max(id))) or 0 for id in given)
        made = survive(found, assign(found, stored, retired, highest), options)

        # A row that is held stays in its cluster. A cluster with no other rows stays as it is.
        is_absent = ~sa.exists().where(same(batch.rows, stored, key), ~batch.rows.c[BAD_KEY])
        stays = [~sa.exists().where(same(batch.good, stored, key)), ~is_absent if deletes else sa.true()]
        clusters = self._with(made.clusters, stored, *stays)
        survivors = made.survivors
        origins = made.origins
        if workspace.any(stored, *stays):
            frozen = sa.except_(*(sa.select(each.rows.c[CLUSTER]) for each in (clusters, made.clusters)))
            rows = self._stored(target, survivors.columns)
            sources = self._stored(tables[_ORIGINS], origins.columns)
            survivors = self._with(survivors, rows, rows.c[options.cluster].in_(frozen))
            origins = self._with(origins, sources, sources.c[CLUSTER].in_(frozen))
        said = [*pair_columns(key), Column(DECISION, TEXT)]
        wanted = {
            _CLUSTERS: clusters,
            _ORIGINS: origins,
            _RETIRED: retire(stored, retired, clusters.rows, key),
            _DECISIONS: Made(found.decided, said, len(said) - 1),
        }

        own = self._merge(survivors, target)
        absent = workspace.count(stored, is_absent)
        gained = workspace.count(batch.good, ~sa.exists().where(same(stored, batch.good, key))) if absent else 0
        result = report(found, made, self.source, conformed.sensitive, options.source_column)
        parts: dict[str, Any] = {"batch": batch, "made": own.batch, "absent": absent, "notes": self._notes(result)}
        parts["members"] = (tables[_CLUSTERS].rows, gained, absent * deletes)  # so that a merge is no loss
        planned = _Planned(**vars(own) | parts, found=result)
        for pattern, rows_wanted in wanted.items():
            is_members = pattern == _CLUSTERS
            beside = self._merge(rows_wanted, tables[pattern], batch if is_members else None)
            planned = planned.then(beside.changes, beside.needs)
            planned = _with_tags(planned, beside) if is_members else planned
            if self.verification and (count := sum(change.expected or 0 for change in beside.changes)):
                planned = planned.then([], notes=[Note(f"In {tables[pattern].name}, {plural(count, 'row')} differed.")])
                planned = planned if own.changes else planned.differing(count)
        return planned

    def _resolve(self, batch: Batch, table: Target) -> Resolution:
        records = Records.of(self.workspace, self.source.label, batch.good, batch.columns, batch.key)
        stored = self._stored(table, [*pair_columns(batch.key), Column(DECISION, TEXT)])
        sheet = self.options.reviewed
        said: Decisions = {
            decisions.pair_of(pair, batch.key): word for *pair, word in self.workspace.fetch(sa.select(stored))
        }
        if sheet is not None and not self.verification and not decisions.is_gone(sheet):
            said = decisions.updated(said, decisions.read_sheet(sheet, batch.key, records.widths))
        return resolve_records(records, self.options, said)

    def _notes(self, result: Deduplication) -> tuple[Note, ...]:
        if self.verification:
            return ()
        notes = [Note(text) for text in result.notes]
        if decisions.is_gone(self.options.reviewed):
            notes.append(Note(f"There is no {self.options.reviewed}, so only earlier decisions apply."))
        if not result.ok:
            waiting = plural(result.doubtful.count(), "doubtful pair")
            notes.append(Note(f"{waiting}. The result's export_review writes the sheet.", "review"))
        return tuple(notes)

    def _stored(self, table: Target, columns: list[Column]) -> sa.FromClause:
        rows = table.snapshot(self.workspace, columns, None)
        return self.workspace.view(sa.select(*(cast(rows.c[c.name], c.type).label(c.name) for c in columns)))

    def _with(self, made: Made, stored: sa.FromClause, *where: Expression) -> Made:
        """With some stored rows too, each key once."""
        new, old = (sa.select(*(rows.c[c.name] for c in made.columns)) for rows in (made.rows, stored))
        keys = [stored.c[column.name] for column in made.columns[: made.key]]
        copy = sa.func.row_number().over(partition_by=keys, order_by=list(stored.c))
        kept = old.add_columns(copy.label("dw__copy")).where(*where).subquery("kept")
        once = sa.select(*(kept.c[c.name] for c in made.columns)).where(kept.c.dw__copy == 1)
        return replace(made, rows=self.workspace.keep(sa.union_all(new, once)))

    def _merge(self, made: Made, table: Target, source: Batch | None = None) -> ChangeSet:
        """Rows that each stand for one of the `source`'s take its audit key, which names the screens that it failed."""
        workspace = self.workspace
        entry = self.attempt.entry
        batch = Batch.of(workspace, made.in_order, made.columns, made.columns[: made.key])
        if source and STAMP in (good := source.good).c:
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
