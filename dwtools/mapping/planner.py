"""Loading one of a mapping's tables. Its rows are known by their source and their key there."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.core.names import plural
from dwtools.core.notes import Note
from dwtools.core.sensitive import Anywhere
from dwtools.core.types import INTEGER, TEXT, Column
from dwtools.dialects import Expression, Rows, same
from dwtools.loading.attempt import Attempt
from dwtools.loading.batch import Batch, replacing
from dwtools.loading.changeset import Change, ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.suspense.retry import value_in
from dwtools.loading.target import Target
from dwtools.mapping.binding import Binding
from dwtools.mapping.crosswalk import TARGET_KEY, Crosswalk, assign_keys
from dwtools.mapping.deletes import SourceDeletes
from dwtools.mapping.mapped import MappedTable, for_table
from dwtools.mapping.model import IDENTITY, SOURCE, SourceTable, TargetTable
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.references import hold_descendants, look_up, moved_references, parent_keys, record_column
from dwtools.mapping.values import FAILED, UNMAPPED, UNREADABLE, is_marked
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.sensitive import sensitive_at
from dwtools.tables.staged import NUMBER, REASON, UNSPLIT

_Parents = dict[str, sa.FromClause]  # by target table, its `parent_keys`
_WHY = {
    FAILED: "The expression for column {name!r} failed. Correct the row, or the mapping.",
    UNMAPPED: "Column {name!r} has a value that its value map lacks. Add it to the map, or correct the row.",
    UNREADABLE: "The value for column {name!r} cannot be kept as {type}. Correct the row, or the mapping.",
}


class ConsolidationPlanner(MergePlanner):
    source: MappedTable
    options: ConsolidateOptions

    def open(self) -> None:
        """Find the table in its mapping, which settles the load's source and its options."""
        options = self.options
        self.source = for_table(self.source, options, self.attempt.entry.table_name).with_formats(self._parse_format)
        self.options = _load_options(options, self.source, self.attempt)
        self.target_table = self.source.target_table
        self.retired = [name.lower() for name in options.retired]
        self.binding = Binding(self.attempt.ledger, self.source)
        self.source_deletes = SourceDeletes(self.workspace, self.source, options)

    def _parse_format(self, target_table: TargetTable, source_table: SourceTable) -> ParseFormat:
        return self.binding.parse_format(target_table, source_table)

    @property
    def memory(self) -> dict[str, Any]:
        return self.binding.next_state()

    def reads_again(self, held: sa.FromClause) -> Expression:
        source = value_in(held, SOURCE.name)
        names = [name for (name,) in self.workspace.fetch(sa.select(source).distinct())]
        kept = [name for name in names if self.source_deletes.policy(name) == "keep"]
        return sa.func.coalesce(source, "").not_in(kept)

    def gives_up(self, held: sa.FromClause) -> Expression:
        return sa.func.coalesce(value_in(held, SOURCE.name), "").in_(self.retired)

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        """Hold the rows with a marked value, such as #UNMAPPED. It is never stored, unless a steward corrects it."""
        raw = self.source.raw
        assert raw is not None
        rules = [
            (name, rule)
            for source_table in self.target_table.source_tables
            for name, rule in source_table.rules.items()
        ]
        derived = {name for name, rule in rules if rule.expression or rule.pairs}
        faults = []
        for i, (given, column) in enumerate(zip(self.target_table.conformed_columns, columns, strict=True)):
            if given.type == TEXT and given.name not in derived:  # plain copies are never marked
                continue
            text: Expression = rows.c[column.name]
            if given.type != TEXT:  # a mark fits no other type, so it is only in the raw text
                text = sa.case((text.is_(None) & rows.c[REASON].is_not(None), raw.c[f"t{i}"]))
            for mark, why in _WHY.items():
                faults.append((is_marked(text, mark), why.format(name=column.name, type=given.type)))
        if not faults:
            return rows, []
        reason = sa.case((rows.c[UNSPLIT], rows.c[REASON]), *faults, else_=rows.c[REASON])
        joined = rows.outerjoin(raw, raw.c.rowid == rows.c[NUMBER])
        return self.workspace.keep(replacing(rows, REASON, reason).select_from(joined)), []

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        """Give the rows their target keys and references, and merge them. Each source table decides its own deletes."""
        self.source_deletes.survey(batch, target)
        self._refuse_other_sources(target)
        crosswalk = self._assign_keys(batch, target)
        parents = self._parent_keys(target)
        keyed = self._with_target_keys(batch, target, crosswalk, parents)
        planned = super().merge(conformed, keyed, target, False)
        planned = self.source_deletes.add_deletes(planned, target)
        planned = self._add_crosswalk(planned, keyed, crosswalk)
        return self._follow_clusters(planned, target, parents)

    def _refuse_other_sources(self, target: Target) -> None:
        if not self.options.adopt or self.verification:
            stored = [(source, table) for source, table in self.source_deletes.stored if source not in self.retired]
            self.binding.refuse_changes(target, stored)

    def _assign_keys(self, batch: Batch, target: Target) -> Crosswalk:
        key = self.source.key_of(self.target_table.name)
        return assign_keys(self.workspace, target, replace(key, name=target.spelling(key.name)), batch.good)

    def _parent_keys(self, target: Target) -> _Parents:
        names = self.target_table.parents
        return {name: parent_keys(self.workspace, target.session, self.source, name) for name in names}

    def _with_target_keys(self, batch: Batch, target: Target, crosswalk: Crosswalk, parents: _Parents) -> Batch:
        """Return the batch with target keys, for its rows and in their references.

        The lookups use the columns' names as the mapping has them, and the batch those of the stored table.
        """
        key = self.source.key_of(self.target_table.name)
        known = crosswalk.keys
        names = [column.name for column in self.target_table.conformed_columns]
        in_mapping = {target.spelling(name): name for name in reversed(names)}
        select = sa.select(
            *(column.label(in_mapping.get(column.name, column.name)) for column in batch.rows.c),
            known.c[TARGET_KEY.name].label(key.name),
        )
        joined = batch.rows.outerjoin(known, same(batch.rows, known, IDENTITY))
        rows = self._look_up(self.workspace.view(select.select_from(joined)), batch, target, known, parents)
        rows = self.workspace.view(sa.select(*(column.label(target.spelling(column.name)) for column in rows.c)))
        columns = self._stored_columns(key, dict(zip(names, batch.columns, strict=True)))
        return replace(batch, rows=rows, columns=tuple(replace(c, name=target.spelling(c.name)) for c in columns))

    def _look_up(
        self, rows: sa.FromClause, batch: Batch, target: Target, known: sa.FromClause, parents: _Parents
    ) -> sa.FromClause:
        """Look up the references. One into the table itself may point to any row that stays, or that loads now."""
        workspace = self.workspace
        name = self.target_table.name
        if not self.target_table.references_to([name]):
            return workspace.keep(look_up(self.source, rows, parents))
        stored = target.snapshot(workspace, IDENTITY, None)
        staying = workspace.keep(sa.select(stored).where(self.source_deletes.stays(stored)))
        is_there = sa.or_(*(sa.exists().where(same(each, known, IDENTITY)) for each in (staying, batch.good)))
        own_keys = workspace.keep(sa.select(known).where(is_there))
        rows = workspace.keep(look_up(self.source, rows, parents | {name: own_keys}))
        return workspace.keep(hold_descendants(self.target_table, rows, self.source.key_of(name), staying))

    def _stored_columns(self, key: Column, typed: dict[str, Column]) -> list[Column]:
        attributes = self.target_table.attributes
        own = [Column(field.name, INTEGER) if field.parent else typed[field.name] for field in attributes]
        records = [record_column(field) for field in self.target_table.references_to(self.source.deduplicated)]
        return [key, *own, *IDENTITY, *records]

    def _add_crosswalk(self, planned: ChangeSet, keyed: Batch, crosswalk: Crosswalk) -> ChangeSet:
        """Add the crosswalk's new rows to a change set, and have the table indexed by both of its keys."""
        added, need = crosswalk.additions(keyed.good)
        own = replace(planned.needs[0], indexes=[IDENTITY, keyed.columns[:1]])
        return replace(planned, needs=(own,)).then(added, [need])

    def _follow_clusters(self, planned: ChangeSet, target: Target, parents: _Parents) -> ChangeSet:
        """Add updates, so that rows which are retired, held or kept still follow their parents to other clusters."""
        workspace = self.workspace
        fields = self.target_table.references_to(self.source.deduplicated)
        if not fields or not target.rows:
            return planned
        links = [column for field in fields for column in (Column(field.name, INTEGER), record_column(field))]
        stored_links = [replace(column, name=target.spelling(column.name)) for column in links]
        stored = target.snapshot(workspace, [*IDENTITY, *stored_links], None)
        is_given = sa.exists().where(same(planned.batch.good, stored, IDENTITY))
        values = (stored.c[target.spelling(c.name)].label(c.name) for c in (*IDENTITY, *links))
        left = workspace.keep(sa.select(*values).where(self.source_deletes.stays(stored), ~is_given))
        for name, select in moved_references(self.source, left, parents).items():
            moved = workspace.keep(select)
            if count := workspace.count(moved):
                column = Column(target.spelling(name), INTEGER)
                given = sa.select(*(moved.c[c.name] for c in IDENTITY), moved.c[name].label(column.name))
                rows = Rows(workspace, given, (*IDENTITY, column))
                change = Change("update", target.name, rows, tuple(c.name for c in IDENTITY), count)
                note = f"{name} followed a merge or a split in {plural(count, 'row')} that no source gave this time."
                planned = planned.then([change], notes=[Note(note)]).counting_updates(count)
        return planned

    def guard(self, planned: ChangeSet) -> None:
        self.source_deletes.guard()


def _load_options(options: ConsolidateOptions, mapped: MappedTable, attempt: Attempt) -> ConsolidateOptions:
    """Return the options with what the mapping settles: the key, the types, and which columns are sensitive."""
    sensitive = mapped.sensitive_columns(sensitive_at(attempt.ledger.session) | options.sensitive)
    settled = {
        "key": tuple(column.name for column in IDENTITY),
        "cursor": False,
        "types": {column.name: column.type for column in mapped.target_table.conformed_columns},
        "sensitive": (*options.sensitive, *map(Anywhere, sensitive)),
    }
    return options.model_copy(update=settled)
