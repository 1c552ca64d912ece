"""Loading one of a mapping's tables. Its rows are known by their source and their key there."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.core.sensitive import Anywhere
from dwtools.core.types import INTEGER, TEXT, Column
from dwtools.dialects import Expression, Rows, Workspace, same
from dwtools.loading.attempt import Attempt
from dwtools.loading.batch import Batch, replacing
from dwtools.loading.changeset import Change, ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import ExtractPlan, Verification
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.suspense.retry import value_in
from dwtools.loading.target import Target
from dwtools.mapping.binding import Binding
from dwtools.mapping.crosswalk import TARGET_KEY, Crosswalk
from dwtools.mapping.deletes import Absences
from dwtools.mapping.mapped import Mapped, for_table
from dwtools.mapping.model import IDENTITY, SOURCE, Feed, Goal
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.references import following, hold_descendants, keys_of, look_up, record_column
from dwtools.mapping.values import FAILED, UNMAPPED, UNREADABLE, is_marked
from dwtools.tables import Table
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.sensitive import sensitive_at
from dwtools.tables.staged import NUMBER, REASON, UNSPLIT

_WHY = {
    FAILED: "The expression for column {name!r} failed. Correct the row, or the mapping.",
    UNMAPPED: "Column {name!r} has a value that its value map lacks. Add it to the map, or correct the row.",
    UNREADABLE: "The value for column {name!r} cannot be kept as {type}. Correct the row, or the mapping.",
}


class ConsolidationPlanner(MergePlanner):
    source: Mapped
    options: ConsolidateOptions

    def __init__(
        self,
        workspace: Workspace,
        attempt: Attempt,
        source: Table,
        options: ConsolidateOptions,
        check: Verification | None,
    ) -> None:
        mapped = for_table(source, options, attempt.entry.table_name).recalling(self._parse_format)
        followers = mapped.following(sensitive_at(attempt.ledger.session) | options.sensitive)
        settled = {"key": tuple(column.name for column in IDENTITY), "cursor": False}
        settled |= {"types": {column.name: column.type for column in mapped.goal.given}}
        settled |= {"sensitive": (*options.sensitive, *map(Anywhere, followers))}
        super().__init__(workspace, attempt, mapped, options.model_copy(update=settled), check)
        self.goal = mapped.goal
        self.retired = [name.lower() for name in options.retired]
        self.binding = Binding(attempt.ledger, mapped)
        self.absences = Absences(workspace, mapped, options)

    def _parse_format(self, goal: Goal, feed: Feed) -> ParseFormat:
        return self.binding.parse_format(goal, feed)

    @property
    def memory(self) -> dict[str, Any]:
        return self.binding.memory

    def reads_again(self, held: sa.FromClause) -> Expression:
        source = value_in(held, SOURCE.name)
        names = [name for (name,) in self.workspace.fetch(sa.select(source).distinct())]
        kept = [name for name in names if self.absences.policy(name) == "keep"]
        return sa.func.coalesce(source, "").not_in(kept)

    def gives_up(self, held: sa.FromClause) -> Expression:
        return sa.func.coalesce(value_in(held, SOURCE.name), "").in_(self.retired)

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        """A marked value is never stored, unless a steward has corrected it."""
        raw = self.source.raw
        faults = []
        assert raw is not None
        rules = [(name, rule) for feed in self.goal.feeds for name, rule in feed.rules.items()]
        made = {name for name, rule in rules if rule.expression or rule.pairs}
        for i, (given, column) in enumerate(zip(self.goal.given, columns, strict=True)):
            value = rows.c[column.name]
            is_text = given.type == TEXT
            text = value if is_text else sa.case((value.is_(None) & rows.c[REASON].is_not(None), raw.c[f"t{i}"]))
            if given.name in made or not is_text:
                faults += [
                    (is_marked(text, m), why.format(name=column.name, type=given.type)) for m, why in _WHY.items()
                ]
        if not faults:
            return rows, []
        reason = sa.case((rows.c[UNSPLIT], rows.c[REASON]), *faults, else_=rows.c[REASON])
        joined = rows.outerjoin(raw, raw.c.rowid == rows.c[NUMBER])
        return self.workspace.keep(replacing(rows, REASON, reason).select_from(joined)), []

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        workspace = self.workspace
        goal = self.goal
        absences = self.absences
        absences.survey(batch, target)
        if not self.options.adopt or self.verification:
            self.binding.claim(target, [feed for feed in absences.stored if feed[0] not in self.retired])
        key = self.source.key_of(goal.name)
        crosswalk = Crosswalk(workspace, target, replace(key, name=target.spelling(key.name)), batch.good)
        keys = {name: keys_of(workspace, target.session, self.source, name) for name in goal.parents}
        keyed = self._keyed(batch, target, crosswalk, keys)
        planned = absences.deleting(super().merge(conformed, keyed, target, False), target)
        added, need = crosswalk.additions(keyed.good)
        own = replace(planned.needs[0], indexes=[IDENTITY, keyed.columns[:1]])
        return self._followed(replace(planned, needs=(own,)).then(added, [need]), target, keys)

    def _keyed(self, batch: Batch, target: Target, crosswalk: Crosswalk, keys: dict[str, sa.FromClause]) -> Batch:
        """The batch with target keys, for its rows and in their references."""
        workspace = self.workspace
        goal = self.goal
        key = self.source.key_of(self.goal.name)
        known = crosswalk.keys
        spelled = {c.name: target.spelling(c.name) for c in goal.given}
        rows = workspace.view(
            sa.select(
                *(c.label(next((n for n, own in spelled.items() if own == c.name), c.name)) for c in batch.rows.c),
                known.c[TARGET_KEY.name].label(key.name),
            ).select_from(batch.rows.outerjoin(known, same(batch.rows, known, IDENTITY)))
        )
        if is_recursive := any(field.parent == goal.name for field in goal.references):
            stored = target.snapshot(workspace, IDENTITY, None)
            staying = workspace.keep(sa.select(stored).where(self.absences.stays(stored)))
            is_there = sa.or_(*(sa.exists().where(same(each, known, IDENTITY)) for each in (staying, batch.good)))
            keys = keys | {goal.name: workspace.keep(sa.select(known).where(is_there))}
        rows = workspace.keep(look_up(self.source, rows, keys))
        if is_recursive:
            rows = workspace.keep(hold_descendants(goal, rows, key, staying))
        typed = dict(zip(spelled, batch.columns, strict=True))
        own = [Column(f.name, INTEGER) if f.parent else typed[f.name] for f in goal.fields if not f.is_key]
        records = [record_column(field) for field in goal.references if field.parent in self.source.merged]
        columns = tuple(replace(c, name=target.spelling(c.name)) for c in (key, *own, *IDENTITY, *records))
        rows = workspace.view(sa.select(*(c.label(target.spelling(c.name)) for c in rows.c)))
        return replace(batch, rows=rows, columns=columns)

    def _followed(self, planned: ChangeSet, target: Target, keys: dict[str, sa.FromClause]) -> ChangeSet:
        """Rows that are retired, held or kept still follow their parents from cluster to cluster."""
        workspace = self.workspace
        batch = planned.batch
        fields = [field for field in self.goal.references if field.parent in self.source.merged]
        if not fields or not target.rows:
            return planned
        links = [column for field in fields for column in (Column(field.name, INTEGER), record_column(field))]
        stored = target.snapshot(
            workspace, [*IDENTITY, *(replace(c, name=target.spelling(c.name)) for c in links)], None
        )
        stays = self.absences.stays(stored)
        values = (stored.c[target.spelling(c.name)].label(c.name) for c in (*IDENTITY, *links))
        left = workspace.keep(sa.select(*values).where(stays, ~sa.exists().where(same(batch.good, stored, IDENTITY))))
        for name, select in following(self.source, left, keys).items():
            if count := workspace.count(moved := workspace.keep(select)):
                column = Column(target.spelling(name), INTEGER)
                given = sa.select(*(moved.c[c.name] for c in IDENTITY), moved.c[name].label(column.name))
                rows = Rows(workspace, given, (*IDENTITY, column))
                change = Change("update", target.name, rows, tuple(c.name for c in IDENTITY), count)
                note = f"{name} followed a merge or a split in {plural(count, 'row')} that no source gave this time."
                planned = planned.then([change], notes=[Note(note)]).differing(count)
        return planned

    def guard(self, planned: ChangeSet) -> None:
        self.absences.guard()
