"""PostgreSQL's replication slots and publications. Each reader has one of each, under one name."""

import hashlib
import re
from contextlib import suppress

from dwtools.core.errors import ConfigError, EngineError
from dwtools.core.names import suggest
from dwtools.dialects.logs.contract import LogPosition, Slot
from dwtools.dialects.postgresql.log.catalog import Source, ask
from dwtools.dialects.session import Session
from dwtools.dialects.sql import Verbatim
from dwtools.dialects.waiting import LockTimeoutError

_HASH_DIGITS = 16
_OURS = f"^dw_[a-z0-9_]*_[0-9a-f]{{{_HASH_DIGITS}}}$"
_IS_LOST = "(wal_status = 'lost' OR restart_lsn IS NULL)"
_HERE = "database = current_database() AND plugin = 'pgoutput'"

_ALL = f"""SELECT slot_name,
        (SELECT min(CAST(CAST(prrelid AS regclass) AS text)) FROM pg_publication_rel
            JOIN pg_publication p ON p.oid = prpubid WHERE pubname = slot_name),
        now - confirmed_flush_lsn, now - restart_lsn, {_IS_LOST}
    FROM pg_replication_slots,
        LATERAL (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END)
        AS server(now)
    WHERE {_HERE} AND slot_name ~ :ours ORDER BY 1"""
# Row filters and column lists are asked for by way of JSON, since versions before 15 have no such columns.
_PUBLICATION = """SELECT concat(r.oid, '/', p.xmin) FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid
    WHERE pubname = :name AND prrelid = :oid AND pubinsert AND pubupdate AND pubdelete AND pubtruncate AND pubviaroot
    AND to_jsonb(r) ->> 'prqual' IS NULL AND to_jsonb(r) ->> 'prattrs' IS NULL"""
_RIGHTS = """SELECT pg_has_role(relowner, 'USAGE') AND has_database_privilege(current_database(), 'CREATE')
    FROM pg_class WHERE oid = :oid"""
_ROOM = """SELECT count(*), CAST(current_setting('max_replication_slots') AS int) FROM pg_replication_slots
    WHERE right(slot_name, :digits) <> right(:name, :digits)"""


def format_lsn(lsn: int) -> str:
    """Return a position in the log as a pg_lsn is written."""
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


class PostgresSlots:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.label = session.address.label

    def name_for(self, table: str, reader: str) -> str:
        """Return the name of a reader's slot. It depends on the database too, since a server has one list of slots."""
        ((database,),) = ask(self.session, "SELECT current_database()")
        digest = hashlib.sha256(f"{database}\0{reader}".encode()).hexdigest()[:_HASH_DIGITS]
        return f"dw_{re.sub('[^a-z0-9]+', '_', table.lower())[:40]}_{digest}"

    def all(self) -> list[Slot]:
        return [
            Slot(name, table, int(backlog or 0), int(retained or 0), bool(is_lost))
            for name, table, backlog, retained, is_lost in ask(self.session, _ALL, ours=_OURS)
        ]

    def confirmed(self, name: str) -> int | None:
        """Return where a slot's changes start, or None if it is gone or lost."""
        sql = f"""SELECT confirmed_flush_lsn - '0/0' FROM pg_replication_slots
            WHERE {_HERE} AND slot_name = :name AND confirmed_flush_lsn IS NOT NULL AND NOT {_IS_LOST}"""
        return next((int(lsn) for (lsn,) in ask(self.session, sql, name=name)), None)

    def publication(self, name: str, source: Source) -> str | None:
        """Return a mark that changes when the publication does. It is None unless all the table's changes are in it."""
        return next((mark for (mark,) in ask(self.session, _PUBLICATION, name=name, oid=source.oid)), None)

    def advance(self, position: LogPosition) -> None:
        confirmed = self.confirmed(position["slot"])
        if confirmed is not None and confirmed < position["lsn"]:
            sql = "SELECT 1 FROM pg_replication_slot_advance(:name, CAST(:lsn AS pg_lsn))"
            ask(self.session, sql, name=position["slot"], lsn=format_lsn(position["lsn"]))

    def check(self, name: str, source: Source) -> None:
        """Refuse what `create` could not finish."""
        if not self.publication(name, source) and not ask(self.session, _RIGHTS, oid=source.oid)[0][0]:
            raise ConfigError(
                f"{source.label} must be published, which takes its owner, with CREATE on the database. "
                f"Connect as that user, or have them run: {_publishing(name, source)}"
            )
        ((used, allowed),) = ask(self.session, _ROOM, name=name, digits=_HASH_DIGITS)
        if used >= allowed:
            raise ConfigError(
                f"{self.label} has no free replication slot: all {allowed} are taken. "
                "Drop one that is no longer read, or raise max_replication_slots and restart the server."
            )

    def create(self, name: str, source: Source) -> None:
        """Make a publication and then a slot. The order matters: each change is decoded with the catalog as it was."""
        for slot in self.all():
            if slot.name == name:
                self._drop_slot(name)
            elif slot.name[-_HASH_DIGITS:] == name[-_HASH_DIGITS:]:  # this reader's, from when it read another table
                self._drop_slot(slot.name)
                with suppress(EngineError):  # it may be the table's owner's to drop
                    self._drop_publication(slot.name)
        is_published = self.publication(name, source)
        if not is_published:
            self._drop_publication(name)
            self._run_waiting(_publishing(name, source), f"publish {source.label}")
        try:
            sql = f"SELECT 1 FROM pg_create_logical_replication_slot('{name}', 'pgoutput')"
            self._run_waiting(sql, f"make a slot for {source.label}")
        except BaseException:
            if not is_published:
                with suppress(EngineError):
                    self._drop_publication(name)
            raise

    def _run_waiting(self, sql: str, purpose: str) -> None:
        """Run a statement that waits for open transactions, and say so if the wait runs out."""
        try:
            self.session.execute(Verbatim(sql))
        except LockTimeoutError:
            raise LockTimeoutError(
                f"Waited {self.session.wait:g} seconds to {purpose}, for transactions that are open on the server. "
                "Let them end, then try again."
            ) from None

    def drop(self, name: str) -> None:
        slots = [slot.name for slot in self.all()]
        sql = "SELECT pubname FROM pg_publication WHERE pubname ~ :ours"
        known = {*slots, *(found for (found,) in ask(self.session, sql, ours=_OURS))}
        if name not in known:
            raise ConfigError(f"{self.label} has no slot {name!r} that dwtools made. {suggest(name, sorted(known))}")
        if name in slots:
            self._drop_slot(name)
        try:
            self._drop_publication(name)
        except EngineError as error:
            raise EngineError(
                f"{error}. The slot is gone, but not its publication. Have its owner run: DROP PUBLICATION {name}"
            ) from None

    def _drop_slot(self, name: str) -> None:
        ask(self.session, "SELECT pg_drop_replication_slot(:name)", name=name)

    def _drop_publication(self, name: str) -> None:
        self.session.execute(Verbatim(f"DROP PUBLICATION IF EXISTS {name}"))


def _publishing(name: str, source: Source) -> str:
    return f"CREATE PUBLICATION {name} FOR TABLE {source.name} WITH (publish_via_partition_root = true)"
