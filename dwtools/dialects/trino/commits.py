"""Several tables' statements committed as one, although Iceberg commits each by itself.

The statements are first stored in `dw_intent`, with each table's snapshot. Whoever finds that table left behind asks
the snapshots which statements committed. If none did, the intent is dropped, and otherwise the rest are run. This is a
stored format. One lock covers every commit, so nothing else of dwtools' writes between a crash and its recovery.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any

from dwtools.core import lock_names
from dwtools.core.errors import ConfigError, EngineError, Error, TransientError
from dwtools.core.stored_json import Key, from_json, to_json
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import quote
from dwtools.dialects.trino.scratch import Scratch
from dwtools.dialects.trino.types import literal

if TYPE_CHECKING:
    from dwtools.dialects.trino.reading import TrinoReader

FORMAT = 1
INTENT = TableName("dw_intent")
_QUIET_SECONDS = 60  # without a statement, after which a writer on another machine is taken for dead
_WIDEST = 150  # columns. Trino 434 can compile a MERGE of so many, and not one of 300.
_WAY_OUT = f"To give it up, drop the table {INTENT}, and reconcile every table of that run with repair=True."


@dataclass(frozen=True)
class Step:
    """One statement of a commit, as `dw_intent` stores it."""

    sql: Annotated[str, Key("sql")]
    name: Annotated[str | None, Key("name")] = None  # of the table that it writes. A step without one can be repeated.
    schema: Annotated[str | None, Key("schema")] = None
    written: Annotated[int, Key("written")] = 0  # the rows that its snapshot adds
    is_new: Annotated[bool, Key("is_new")] = False
    snapshot: Annotated[int | None, Key("snapshot")] = None  # the table's, before it
    # Of a user's table, which may be edited by hand: its rows after the step, given `dw_before`, and their types.
    outcome: Annotated[str | None, Key("outcome")] = None
    types: Annotated[dict[str, str], Key("types")] = field(default_factory=dict)


class Commits:
    def __init__(self, session: TrinoReader) -> None:
        self._session = session
        self._intent = session.qualified(INTENT)
        self._tag = f"/* dwtools commit {hashlib.sha256(self._intent.encode()).hexdigest()[:16]} */"
        # A statement runs on when its client dies. By FINISHING it has committed, and only waits to say so.
        self._running = (
            f"SELECT query_id FROM system.runtime.queries WHERE starts_with(query, {literal(self._tag)}) "
            "AND state NOT IN ('FINISHING', 'FINISHED', 'FAILED')"
        )
        self._machine = Scratch(session).machine
        self.is_in_doubt = False  # this session may have left an intent

    def catch_up(self) -> None:
        """Finish or discard what a dead writer left, and drop its scratch tables."""
        session = self._session
        scratch = Scratch(self._session)
        hidden = (
            f"SELECT table_name FROM {session.qualified(TableName('tables', 'information_schema'))} "
            f"WHERE table_schema = {literal(session.default_schema())}"
        )
        names = [name for (name,) in session.run(f"{hidden} UNION ALL SELECT '' FROM ({self._running})")]
        dead = scratch.dead(names)  # found first: a writer that is dead now can leave no intent later
        if dead or self.is_in_doubt or {"", INTENT.name}.intersection(names):
            with self.alone():
                for table in dead:
                    scratch.drop(table)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within the block, no other commit is under way or unfinished."""
        with Session.lock(self._session, lock_names.TRINO_COMMIT):
            self._settle()
            yield

    def commit(self, steps: Sequence[Step]) -> None:
        """Commit the steps, all or none. The first decides: once it has committed, the others will."""
        if len(steps) == 1 and (steps[0].is_new or not steps[0].name):  # it adds no snapshot to a table of an intent
            self.send(steps[0].sql)
            return
        with self.alone():
            if len(steps) == 1:
                self.send(steps[0].sql)
                return
            self._check(steps[1:])
            steps = self._with_snapshots(steps)
            record = json.dumps([to_json(step) for step in steps], ensure_ascii=False)
            self.is_in_doubt = True
            done = 0
            try:
                # It holds every statement, so one that is too long for the cluster fails here, before any has run.
                row = f"{FORMAT} AS format, {literal(self._machine)} AS machine, {literal(record)} AS steps"
                self.send(f"CREATE TABLE {self._intent} AS SELECT {row}")
                for step in steps:
                    self.send(step.sql)
                    done += 1
                self.send(f"DROP TABLE {self._intent}")
                self.is_in_doubt = False
            except EngineError:
                is_finished = False
                with suppress(Error):  # then the next writer will
                    is_finished = self._settle(record)
                if not is_finished and done < len(steps):
                    raise

    def _check(self, later: Sequence[Step]) -> None:
        """Refuse a step that can never succeed. Once the first had committed, it would hold up every load."""
        for step in (step for step in later if step.outcome):
            if step.sql.startswith("MERGE") and len(step.types) > _WIDEST:
                raise EngineError(
                    f"Nothing was changed: this load must also update {step.name}, and Trino may fail to do that in "
                    f"a table of over {_WIDEST} columns. Divide its columns among narrower tables."
                )
            self._session.run(f"EXPLAIN (TYPE VALIDATE) {step.sql}")

    def send(self, sql: str) -> None:
        """Run a statement, and never cancel it.

        Trino would call it failed at once, while its commit might still land.
        """
        with self._session.cursor(f"{self._tag} {sql}", cancels=False) as cursor:
            cursor.fetchall()

    def _metadata(self, step: Step, part: str) -> str:
        return self._session.qualified(TableName(f"{step.name}${part}", step.schema))

    def _head(self, step: Step) -> str:
        return f"SELECT snapshot_id FROM {self._metadata(step, 'refs')} WHERE name = 'main'"

    def _with_snapshots(self, steps: Sequence[Step]) -> list[Step]:
        heads = [f"SELECT {i}, * FROM ({self._head(s)})" for i, s in enumerate(steps) if s.name and not s.is_new]
        found = dict(self._session.run(" UNION ALL ".join(heads))) if heads else {}
        return [replace(step, snapshot=found.get(i)) for i, step in enumerate(steps)]

    def _abandoned(self) -> str | None:
        """Wait until no statement is running, and return the steps of an intent whose writer has gone, if there is one.

        Locks bind only one machine, so another machine's writer is taken for dead after a time without a statement.
        """
        session = self._session
        heard = time.monotonic()
        found: list[Any] = []

        def is_quiet() -> bool:
            nonlocal heard, found
            if session.run(self._running):
                heard = time.monotonic()
                return False
            found = session.run(f"SELECT * FROM {self._intent}") if INTENT.name in session.listed(None) else []
            if found and found[0][0] > FORMAT:
                raise ConfigError(f"A later release of dwtools left a commit in {session.address.label}. Upgrade.")
            return not found or found[0][1] == self._machine or time.monotonic() - heard >= _QUIET_SECONDS

        session._patiently(is_quiet, f"another run's commit in {session.address.label}")
        return str(found[0][2]) if found else None

    def _settle(self, own: str | None = None) -> bool:
        """Finish or discard an abandoned intent. Return whether it was the intent `own`, and was finished."""
        session = self._session
        record = self._abandoned()
        is_begun = False
        if record:
            steps = [from_json(Step, step) for step in json.loads(record)]
            steps = [s for s in steps if not s.name or s.is_new or s.name in session.listed(s.schema)]  # else dropped
            left = [step for step in steps if not self._has_committed(step)]
            is_begun = len(left) < len(steps)
            if is_begun:
                self._finish(left)
            self.send(f"DROP TABLE {self._intent}")
        self.is_in_doubt = False
        return is_begun and record == own

    def _finish(self, steps: Sequence[Step]) -> None:
        try:
            for step in steps:
                self.send(step.sql)
        except TransientError:
            raise
        except EngineError as error:
            what = f"An interrupted commit of {', '.join(step.name for step in steps if step.name)} cannot be finished"
            raise EngineError(f"{what}. {error}. Fix that. {_WAY_OUT}") from None

    def _has_committed(self, step: Step) -> bool:
        """Return whether the table has gained a snapshot of the step's size and effect. Compaction's are `replace`."""
        if not step.name or (step.is_new and step.name not in self._session.listed(step.schema)):
            return False
        added = "CAST(coalesce(element_at(summary, 'added-records'), '0') AS bigint)"
        rows = self._session.run(
            f"SELECT snapshot_id, parent_id, operation <> 'replace' AND {added} = {step.written} "
            f"FROM {self._metadata(step, 'snapshots')}"
        )
        snapshots = {id: (parent, fits) for id, parent, fits in rows}
        at = next((id for (id,) in self._session.run(self._head(step))), None)
        while at != step.snapshot:
            if at not in snapshots:
                raise EngineError(
                    f"{step.name} has lost the snapshots that show whether an interrupted commit reached it. {_WAY_OUT}"
                )
            parent, fits = snapshots[at]
            if fits and (not step.outcome or self._leads_to(step, parent, at)):
                return True
            at = parent
        return False

    def _leads_to(self, step: Step, before: int | None, after: Any) -> bool:
        """Return whether the step turns one snapshot's rows into the other's."""
        table = self._session.qualified(TableName(step.name or "", step.schema))

        def rows(snapshot: int) -> str:
            source = f"{table} FOR VERSION AS OF {snapshot}"
            had = dict(self._session.output(source))  # a column may have been added since
            values = (f"CAST({quote(n) if n in had else 'NULL'} AS {t}) AS {quote(n)}" for n, t in step.types.items())
            return f"SELECT {', '.join(values)} FROM {source}"

        summary = f"SELECT count(*), checksum(ROW({', '.join(map(quote, step.types))}))"
        start = f"{rows(after)} WHERE FALSE" if before is None else rows(before)
        expected = self._session.run(f"WITH dw_before AS ({start}) {summary} FROM ({step.outcome})")
        return expected == self._session.run(f"{summary} FROM ({rows(after)})")
