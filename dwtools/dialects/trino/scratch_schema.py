"""Where the cluster's workspace keeps its tables, and how it tells a statement that the cluster cannot run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from dwtools.core.address import Address
from dwtools.core.errors import ConfigError, EngineError
from dwtools.dialects.session import TableName
from dwtools.dialects.trino.commits import INTENT
from dwtools.dialects.trino.reading import TrinoReader
from dwtools.dialects.trino.scratch import Scratch
from dwtools.dialects.workspace import NotPortableError

_REASONS = {
    "GENERIC_USER_ERROR|INVALID_(CAST|FUNCTION)_ARGUMENT|NUMERIC_VALUE_OUT_OF_RANGE|DIVISION_BY_ZERO": (
        "it cannot treat some value exactly"
    ),
    "QUERY_TEXT_TOO_LARGE|QUERY_HAS_TOO_MANY_STAGES|COMPILER_ERROR|TOO_MANY_ARGUMENTS": "a statement is too big for it",
    "NOT_SUPPORTED": "it does not support a statement",
}
_NO_ROOM = "no scratch table could be made there. Name a schema for those in the URL, with ?scratch=catalog.schema"


@contextmanager
def refusing_unportable() -> Iterator[None]:
    """Within this block, an error that shows the cluster to be unfit for a statement is a `NotPortableError`."""
    try:
        yield
    except EngineError as error:
        for names, reason in _REASONS.items():
            if re.fullmatch(names, error.engine_code or ""):
                raise NotPortableError(reason) from None
        raise


def _for_scratch(address: Address) -> Address | None:
    if not (named := address.url.query.get("scratch")):
        return None
    if not re.fullmatch(r"[^./]+\.[^./]+", str(named)):
        raise ConfigError(f"In the URL of {address.label}, scratch= should be an Iceberg catalog.schema. Correct it.")
    return replace(address, url=address.url.set(database=str(named).replace(".", "/")))


class ScratchSchema:
    """The schema that a URL names as `scratch`, or else the first connection's own in which a table can be made."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        places = [*filter(None, map(_for_scratch, addresses))] or addresses
        self._places = list({address.place: address for address in places}.values())
        self.reader = TrinoReader(addresses[0], write=False, wait=0)
        self._found: tuple[TrinoReader, Scratch] | None = None

    def keep(self, select: str, runner: TrinoReader | None = None) -> tuple[TableName, str, int]:
        """Store a query's rows. Return the new table, its name in full, and the number of its rows."""
        while self._found is None:
            if not self._places:
                raise NotPortableError(_NO_ROOM)
            session = TrinoReader(self._places.pop(0), write=True, wait=0)
            self._found = session, Scratch(session)
            try:
                self._sweep(*self._found)
                return self.keep(select, runner)
            except (ConfigError, EngineError) as error:
                if isinstance(error, EngineError) and error.engine_code != "PERMISSION_DENIED":
                    raise
                self._leave()
        session, scratch = self._found
        table = scratch.name()
        name = session.qualified(table)
        with refusing_unportable():
            ((count,),) = (runner or session).run(f"CREATE TABLE {name} AS {select}")
        return table, name, count

    def run(self, sql: str) -> None:
        """Run a statement that writes to one of its tables."""
        assert self._found
        with refusing_unportable():
            self._found[0].run(sql)

    def drop(self, table: TableName) -> None:
        assert self._found
        self._found[1].drop(table)

    def _sweep(self, session: TrinoReader, scratch: Scratch) -> None:
        """Drop what dead processes left, unless an unfinished commit may need it. No load may ever come to do that."""
        dead = scratch.dead(session.listed(None))
        if dead and INTENT.name not in session.listed(None):
            for table in dead:
                scratch.drop(table)

    def _leave(self) -> None:
        if self._found:
            (session, scratch) = self._found
            self._found = None
            with closing(session):
                scratch.close()

    def close(self) -> None:
        with closing(self.reader):
            self._leave()
