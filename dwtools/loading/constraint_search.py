"""Finding the rows of a change set that the engine refuses, in transactions that are rolled back.

Rows that are refused together are offered again in parts, down to single rows, so a few bad rows among many cost few
statements. A refused row is offered again after the others, since it may only have been waiting for one of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import sqlalchemy as sa

from dwtools.core.errors import Error, HaltError
from dwtools.dialects import Session, TableName, same
from dwtools.dialects.constraints import Attempts, ForeignKey, Refusal, enforcing_foreign_keys, foreign_keys, refusal_in
from dwtools.loading.changeset import Change, write_rows

PLACE = "dw__place"
MOST_REFUSALS = 20_000  # of single rows. Each takes a few statements.
_PARTS = 8
_STEPS_IN_A_TRANSACTION = 500  # PostgreSQL keeps locks for each step's temporary table, and has room for few
_OWN_FAULTS = ("CHECK", "NOT NULL", "type", "spelling")  # no other row can fix these


@dataclass(frozen=True, eq=False)
class Queue:
    """Some of a change's rows, numbered from 0 by PLACE in the order in which they are offered."""

    change: Change
    rows: sa.FromClause
    size: int


@dataclass(frozen=True)
class Step:
    """The rows of a queue that are in a range of places, but for some `gaps`."""

    queue: Queue
    places: range
    gaps: tuple[int, ...] = ()
    found: int | None = None  # the stored rows that it updated or deleted

    @property
    def change(self) -> Change:
        whole = self.queue.change
        rows = self.queue.rows
        select = sa.select(*(rows.c[column.name] for column in whole.rows.columns))
        select = select.where(rows.c[PLACE] >= self.places.start, rows.c[PLACE] < self.places.stop)
        if self.gaps:
            select = select.where(rows.c[PLACE].not_in(self.gaps))
        return replace(whole, rows=replace(whole.rows, select=select), expected=self.found)

    def parts(self) -> list["Step"]:
        """Return the step cut into smaller ones."""
        size = -(-len(self.places) // _PARTS)
        return [Step(self.queue, self.places[at : at + size]) for at in range(0, len(self.places), size)]


Refused = dict[Queue, dict[int, Refusal]]  # by place


@dataclass(frozen=True)
class Sifted:
    refused: Refused
    order: list[Change] | None = None  # if no row is refused: the same changes, in steps that the engine takes


def sift(session: Session, changes: Sequence[Change]) -> Sifted:
    """Return some rows that the engine refuses or, if there are none, an order in which it takes them all."""
    keys = {table: foreign_keys(session, table) for table in {change.table for change in changes}}
    queues = [queue for change in changes for queue in _queues(change, keys[change.table])]
    with enforcing_foreign_keys(session, keys), ExitStack() as stack:
        sifting = _Sifting(session, keys)
        stack.callback(sifting.roll_back)
        if refused := sifting.refused_alone(queues):
            return Sifted(refused)
        if refused := sifting.refused_in_turn(queues):
            return Sifted(refused)
        steps = sifting.accepted_steps()
    if all(_finds_as_planned(change, steps) for change in changes):
        return Sifted({}, [step.change for step in steps])
    return Sifted({})


def _finds_as_planned(change: Change, steps: Sequence[Step]) -> bool:
    """Return whether a change's steps found as many stored rows as were planned.

    Two changes to one stored row must keep their order, and find other rows if they have not.
    """
    counts = [step.found for step in steps if step.queue.change is change]
    return None in counts or change.expected in (None, sum(filter(None, counts)))


def _queue(change: Change, rows: sa.FromClause, *order: sa.ColumnElement[object]) -> Queue:
    workspace = change.rows.workspace
    place = (sa.func.row_number().over(order_by=order) - 1).label(PLACE)
    kept = workspace.keep(sa.select(*(rows.c[column.name] for column in change.rows.columns), place).order_by(place))
    return Queue(change, kept, workspace.count(kept))


def _queues(change: Change, keys: Sequence[ForeignKey]) -> list[Queue]:
    """Return a change's rows in the order in which they are offered.

    Of two rows that clash, the one with the lower key goes in, whatever their order in the source.
    """
    layers = _parents_first(change, keys) if change.action == "insert" else [change.rows.select.subquery()]
    names = change.key or [column.name for column in change.rows.columns]
    queues = [_queue(change, rows, *(rows.c[name] for name in names)) for rows in layers]
    return [queue for queue in queues if queue.size]


def _is_to_itself(key: ForeignKey) -> bool:
    return key.table.casefold() == key.parent.casefold()


def _parents_first(change: Change, keys: Sequence[ForeignKey]) -> Iterator[sa.FromClause]:
    """Yield new rows in layers. Some engines look for a row's parent before the rest of its statement is in."""
    workspace = change.rows.workspace
    given = {column.name for column in change.rows.columns}
    own = [key for key in keys if _is_to_itself(key) and {*key.columns, *key.parent_columns} <= given]
    rest: sa.FromClause = change.rows.select.subquery()
    while own:
        parents = rest.alias()
        waits = []
        for key in own:
            pairs = zip(key.columns, key.parent_columns, strict=True)
            is_parent = sa.and_(*(rest.c[child] == parents.c[parent] for child, parent in pairs))
            waits.append(sa.exists().where(is_parent, ~same(rest, parents, key.parent_columns)).correlate(rest))
        ready = workspace.keep(sa.select(rest).where(~sa.or_(*waits)))
        if not workspace.any(ready):  # none is left, or they form a cycle
            break
        yield ready
        rest = workspace.keep(sa.select(rest).where(sa.or_(*waits)))
    yield rest


def _merged(steps: Sequence[Step]) -> list[Step]:
    """Return one step for each run of steps from one queue."""
    merged = []
    for queue, run in groupby(steps, lambda step: step.queue):
        own = list(run)
        gaps = [place for before, after in pairwise(own) for place in range(before.places.stop, after.places.start)]
        counts = [step.found for step in own]
        found = None if None in counts else sum(filter(None, counts))
        merged.append(Step(queue, range(own[0].places.start, own[-1].places.stop), tuple(gaps), found))
    return merged


class _RollBackError(Exception):
    """Ends a transaction that has served its purpose."""


class _Sifting:
    """One search: the steps that the engine has accepted so far, and the open transaction that has them."""

    def __init__(self, session: Session, keys: dict[TableName, list[ForeignKey]]) -> None:
        self.session = session
        self.keys = keys
        self._accepted: list[Step] = []
        self._merges = True  # the engine takes the accepted steps when they are merged
        self._transaction = ExitStack()
        self._attempts: Attempts | None = None  # None unless a transaction is open
        self._steps_since_start = 0
        self._refusals = 0

    def refused_alone(self, queues: Sequence[Queue]) -> Refused:
        """Return rows that no other row can help. Finding them needs none of the others to be written again."""
        refused: Refused = {}
        for queue in queues:
            if found := dict(self._alone(Step(queue, range(queue.size)))):
                refused[queue] = found
        return refused

    def _alone(self, step: Step) -> Iterator[tuple[int, Refusal]]:
        refusal = self._offer(step)
        self.roll_back()
        self._accepted.clear()
        if refusal is None or not self._is_final(step.queue, refusal):
            return
        yield from self._narrow(step, refusal, self._alone)

    def _is_final(self, queue: Queue, refusal: Refusal) -> bool:
        """Return whether no other row of the change set could fix a refusal."""
        if refusal.rule == "FOREIGN KEY":
            return len(self.keys) == 1 and not any(map(_is_to_itself, self.keys[queue.change.table]))
        return refusal.rule in _OWN_FAULTS

    def refused_in_turn(self, queues: Sequence[Queue]) -> Refused:
        """Return rows that are still refused when the engine has taken all the others that it will."""
        while True:
            before = len(self._accepted)
            refused: Refused = {}
            for queue in queues:
                if found := dict(self._in_turn(Step(queue, range(queue.size)))):
                    refused[queue] = found
            # These are held first, since the others may then pass together, as a swap of unique values must.
            if final := self._only_final(refused):
                return final
            if not refused or len(self._accepted) == before:
                return refused
            self.roll_back()  # or a workspace that is the warehouse would lose the new queues with the transaction
            queues = [self._reversed(queue, list(places)) for queue, places in refused.items()]

    def _in_turn(self, step: Step) -> Iterator[tuple[int, Refusal]]:
        refusal = self._offer(step)
        if refusal is None:
            return
        yield from self._narrow(step, refusal, self._in_turn)

    def _narrow(
        self, step: Step, refusal: Refusal, search: Callable[[Step], Iterator[tuple[int, Refusal]]]
    ) -> Iterator[tuple[int, Refusal]]:
        """Yield a refused step's only row, or else the rows that `search` finds in its parts."""
        if len(step.places) == 1:
            self._count(step, refusal)
            yield step.places.start, refusal
            return
        for part in step.parts():
            yield from search(part)

    def _only_final(self, refused: Refused) -> Refused:
        final: Refused = {}
        for queue, places in refused.items():
            if found := {place: refusal for place, refusal in places.items() if self._is_final(queue, refusal)}:
                final[queue] = found
        return final

    def _reversed(self, queue: Queue, places: list[int]) -> Queue:
        """Return some of a queue's rows backwards. If each waits for the next, they then all go in."""
        rows = sa.select(queue.rows).where(queue.rows.c[PLACE].in_(places)).subquery()
        return _queue(queue.change, rows, rows.c[PLACE].desc())

    def _count(self, step: Step, refusal: Refusal) -> None:
        self._refusals += 1
        if self._refusals > MOST_REFUSALS:
            raise HaltError(
                f"{step.queue.change.table} was not changed: it refused rows over {MOST_REFUSALS:,} times, which is "
                f"too many to try one by one. The last was refused by {refusal}. Correct the source or the table, or "
                "state the rule as a screen with action: suspend."
            )

    def accepted_steps(self) -> list[Step]:
        """Return the fewest steps that the engine has been seen to take."""
        self.roll_back()
        self._start()
        return _merged(self._accepted) if self._merges else self._accepted

    def _offer(self, step: Step) -> Refusal | None:
        """Write a step after those that were accepted, and return why the engine refuses it, if it does."""
        attempts = self._attempts or self._start()
        attempts.begin()
        refusal, found = self._write(step)
        if refusal is None and attempts.breaks_deferred_key():
            refusal = Refusal("FOREIGN KEY")
        if refusal:
            attempts.undo()
        else:
            attempts.keep()
            self._accepted.append(replace(step, found=found))
            self._steps_since_start += 1
        if attempts.is_lost or self._steps_since_start >= _STEPS_IN_A_TRANSACTION:
            self.roll_back()
        return refusal

    def _write(self, step: Step) -> tuple[Refusal | None, int | None]:
        change = step.change
        try:
            return None, write_rows(self.session, change)
        except Error as error:
            refusal = refusal_in(error, [column.name for column in change.rows.columns])
            if refusal is None:
                raise
            return refusal, None

    def _start(self) -> Attempts:
        """Open a transaction that has the accepted steps in it."""
        self._transaction.enter_context(self.session.transaction())
        self._attempts = Attempts(self.session)
        self._attempts.stop_deferring(self.keys)
        self._steps_since_start = 0
        if not self._merges:
            for step in self._accepted:
                write_rows(self.session, step.change)
        elif any(self._write(step)[0] for step in _merged(self._accepted)):
            self._merges = False
            self.roll_back()
            return self._start()
        return self._attempts

    def roll_back(self) -> None:
        self._attempts = None
        with suppress(_RollBackError), self._transaction:
            raise _RollBackError
