"""A SQLAlchemy connection: its settings, its errors and its transactions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from dwtools.core.errors import ConfigError, Error
from dwtools.dialects import row_security
from dwtools.dialects.redaction import has_harmless_state, sqlstate_of
from dwtools.dialects.session import Session
from dwtools.dialects.sql import Verbatim
from dwtools.dialects.waiting import LockTimeoutError, Watch

_REFUSED_LOGIN = re.compile("authentication failed|no password supplied|Access denied|Login failed|ORA-01017")


class Connected(Session):
    driver: ClassVar[str | None] = None
    extra: ClassVar[str | None] = None

    _in_transaction = False
    _statement: Any = None  # the latest

    def _engine_options(self) -> dict[str, Any]:
        return {}

    def _settings(self) -> list[str]:
        return []

    def _prepare(self, connection: sa.Connection) -> None:
        """Settings and checks that depend on what the server says."""

    def _start(self, connection: sa.Connection) -> None:
        """Settings that last for one transaction."""

    def _url(self) -> sa.URL:
        url = self.address.url.difference_update_query([row_security.URL_OPTION])
        return url.set(drivername=self.driver) if self.driver else url

    @cached_property
    def _engine(self) -> sa.Engine:
        url = self._url()
        try:
            return sa.create_engine(url, poolclass=sa.NullPool, hide_parameters=True, **self._engine_options())
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            module = getattr(error, "name", None) or f"the SQLAlchemy dialect for {url.drivername}"
            raise self._missing_driver(module) from None
        except (sa.exc.ArgumentError, TypeError, ValueError) as error:
            raise self._faulty_url(error) from None

    def _missing_driver(self, module: str) -> ConfigError:
        mend = f'pip install "dwtools[{self.extra}]"' if self.extra else f"install {module}"
        label = self.address.label
        return ConfigError(f"{label} needs a driver that is not installed. Next: {mend}", unopened=label)

    def _faulty_url(self, error: Exception) -> ConfigError:
        label = self.address.label
        return ConfigError(f"{label} has a faulty URL: {self.address.scrub(str(error))}", unopened=label)

    def _connect(self) -> sa.Connection:
        engine = self._engine
        with self._errors(TypeError, ValueError):  # what drivers raise for an option they do not know
            connection = engine.connect()
            self._resources.callback(self._disconnect, connection)
            sa.event.listen(connection, "before_execute", self._remember)
            for setting in self._settings():
                connection.execute(Verbatim(setting))
            self._prepare(connection)
            connection.commit()
        return connection

    def _disconnect(self, connection: sa.Connection) -> None:
        with suppress(sa.exc.SQLAlchemyError):
            connection.close()

    @contextmanager
    def _errors(self, *others: type[Exception]) -> Iterator[None]:
        expected: Any = (sa.exc.SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error, *others)
        try:
            yield
        except expected as error:
            cause = getattr(error, "orig", None) or error
            if explained := self._explained(cause):
                raise explained from None
            is_cut = getattr(error, "connection_invalidated", False) or isinstance(error, sa.exc.PendingRollbackError)
            message = self._message(cause)
            if self._open is None and _REFUSED_LOGIN.search(line := message.strip().partition("\n")[0]):
                message = (
                    f"{line.rstrip('.')}. Check the connection's user and password, and any variable that gives them."
                )
            raise self._failure(
                message,
                quotes_values=self._open is not None and self._quotes_values(cause),  # a login has met no rows
                is_transient=is_cut or self._is_transient(cause),
            ) from None

    def _explained(self, error: BaseException) -> Error | None:
        """Our own error, where the driver's would not say what happened."""
        if not self._is_lock_timeout(error):
            return None
        statement = self._watch.latest
        if statement.seconds < 0.9 * self.wait:  # the limit was not `wait`, but a shorter one of the server's
            return None
        return LockTimeoutError.after(self.wait, statement.lock or self._a_lock())

    def _message(self, error: BaseException) -> str:
        if len(error.args) == 2 and error.args[0] == sqlstate_of(error):  # ODBC, which names its layers first
            return re.sub(r"^(\[[^]]*\] ?)*", "", str(error.args[1]))
        is_numbered = len(error.args) == 2 and isinstance(error.args[0], int)  # a code, then the message
        return str(error.args[1] if is_numbered else error)

    def _is_transient(self, error: BaseException) -> bool:
        """In the SQL standard, class 08 is a failed connection and 40001 a lost race. ODBC gives the state first."""
        state = getattr(error, "sqlstate", None) or next(iter(error.args), "")
        return bool(re.fullmatch("08[0-9A-Z]{3}|40001", str(state)))

    def _quotes_values(self, error: BaseException) -> bool:
        """Whether an error may quote a cell. It may, unless it is known not to."""
        return not has_harmless_state(error)

    # Waiting for other sessions

    def _is_lock_timeout(self, error: BaseException) -> bool:
        return False

    def _lock_in_the_way(self) -> str | None:
        """The lock that this session is waiting for, if the server shows one. Another thread calls this."""
        return None

    def _ask_aside(self, statement: sa.Executable) -> list[Any]:
        """A query's rows over a connection of its own, or none if the server will not give them."""
        try:
            with self._engine.connect() as aside:
                return list(aside.execute(statement))
        except sa.exc.SQLAlchemyError:
            return []

    def _remember(self, connection: sa.Connection, statement: Any, *_: Any) -> None:
        self._statement = statement

    def _a_lock(self, table: str | None = None, holder: str = "another session") -> str:
        """A lock in words. By default it is on the latest statement's tables."""
        parts = visitors.iterate(self._statement) if isinstance(self._statement, sa.ClauseElement) else ()
        table = table or " or ".join(sorted({part.name for part in parts if isinstance(part, sa.TableClause)}))
        return f"a lock {f'on {table} ' if table else ''}in {self.address.label}, which {holder} holds"

    @cached_property
    def _watch(self) -> Watch:
        watch = Watch(self.address.label, self.wait, self._lock_in_the_way)
        watch.start()
        return self._resources.enter_context(closing(watch))

    # Transactions and statements

    @contextmanager
    def _begun(self) -> Iterator[sa.Connection]:
        """The connection, in the open transaction or else in one that lasts for this block."""
        connection = self._connection
        with self._errors():
            if self._in_transaction:
                yield connection
            else:
                with connection.begin():
                    self._start(connection)
                    yield connection

    @contextmanager
    def _using(self) -> Iterator[sa.Connection]:
        """The connection, for a statement. Outside `transaction()`, each use commits by itself."""
        with self._watch.statement(), self._begun() as connection:
            yield connection

    @contextmanager
    def transaction(self) -> Iterator[None]:
        was_in_transaction = self._in_transaction
        with self._begun():
            self._in_transaction = True
            try:
                yield
            finally:
                self._in_transaction = was_in_transaction

    def execute(self, statement: Any) -> int:
        with self._using() as connection:
            return int(connection.execute(statement).rowcount)

    def fetch(self, statement: Any) -> list[Any]:
        with self._using() as connection:
            return [tuple(row) for row in connection.execute(statement)]

    def _quote(self, *parts: str | None) -> str:
        """A name for `Verbatim`, which escapes percent signs itself."""
        dialect = self._engine.dialect
        name = ".".join(dialect.identifier_preparer.quote(part) for part in parts if part)
        return name.replace("%%", "%") if dialect.paramstyle in ("format", "pyformat") else name
