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
    driver: ClassVar[str | None] = None  # the SQLAlchemy driver to use, whichever the URL names
    extra: ClassVar[str | None] = None  # the extra of dwtools that installs it

    _in_transaction = False
    _statement: Any = None  # the latest

    def _engine_options(self) -> dict[str, Any]:
        """Return more keywords for `sqlalchemy.create_engine`."""
        return {}

    def _settings(self) -> list[str]:
        """Return the statements to run once, on connecting."""
        return []

    def _prepare(self, connection: sa.Connection) -> None:
        """Make the settings and checks that depend on what the server says, after `_settings`."""

    def _start(self, connection: sa.Connection) -> None:
        """Make the settings that last for one transaction."""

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
        advice = f'pip install "dwtools[{self.extra}]"' if self.extra else f"install {module}"
        label = self.address.label
        return ConfigError(f"{label} needs a driver that is not installed. Next: {advice}", unopened=label)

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
        """Within this block, raise the driver's errors, and any `others`, as our own."""
        expected: Any = (sa.exc.SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error, *others)
        try:
            yield
        except expected as error:
            raise self._our_error(error) from None

    def _our_error(self, error: BaseException) -> Error:
        cause = getattr(error, "orig", None) or error
        if explained := self._explained(cause):
            return explained
        is_cut = getattr(error, "connection_invalidated", False) or isinstance(error, sa.exc.PendingRollbackError)
        is_logging_in = self._open is None
        message = self._message(cause)
        line = message.strip().partition("\n")[0]
        if is_logging_in and _REFUSED_LOGIN.search(line):
            message = f"{line.rstrip('.')}. Check the connection's user and password, and any variable that gives them."
        return self._failure(
            message,
            quotes_values=not is_logging_in and self._quotes_values(cause),  # a login has met no rows
            is_transient=is_cut or self._is_transient(cause),
        )

    def _explained(self, error: BaseException) -> Error | None:
        """Return an error in our own words, where the driver's would not say what happened. Otherwise return None."""
        if not self._is_lock_timeout(error):
            return None
        statement = self._watch.latest
        if statement.seconds < 0.9 * self.wait:  # the limit was not `wait`, but a shorter one of the server's
            return None
        return LockTimeoutError.after(self.wait, statement.lock or self._describe_lock())

    def _message(self, error: BaseException) -> str:
        """Return the text of a driver's error."""
        if len(error.args) == 2 and error.args[0] == sqlstate_of(error):  # ODBC, which names its layers first
            return re.sub(r"^(\[[^]]*\] ?)*", "", str(error.args[1]))
        is_numbered = len(error.args) == 2 and isinstance(error.args[0], int)  # a code, then the message
        return str(error.args[1] if is_numbered else error)

    def _is_transient(self, error: BaseException) -> bool:
        """Return whether the same work may succeed if it is tried again.

        In the SQL standard, class 08 is a failed connection and 40001 a lost race. ODBC gives the state first.
        """
        state = getattr(error, "sqlstate", None) or next(iter(error.args), "")
        return bool(re.fullmatch("08[0-9A-Z]{3}|40001", str(state)))

    def _quotes_values(self, error: BaseException) -> bool:
        """Return whether an error may quote a cell. It may, unless it is known not to."""
        return not has_harmless_state(error)

    # Waiting for other sessions

    def _is_lock_timeout(self, error: BaseException) -> bool:
        """Return whether the server gave up waiting for a lock."""
        return False

    def _lock_in_the_way(self) -> str | None:
        """Describe the lock that this session is waiting for, if the server shows one. Another thread calls this."""
        return None

    def _ask_aside(self, statement: sa.Executable) -> list[Any]:
        """Return a query's rows over a connection of its own, or none if the server will not give them."""
        try:
            with self._engine.connect() as aside:
                return list(aside.execute(statement))
        except sa.exc.SQLAlchemyError:
            return []

    def _remember(self, connection: sa.Connection, statement: Any, *_: Any) -> None:
        self._statement = statement

    def _describe_lock(self, table: str | None = None, holder: str = "another session") -> str:
        """Return a lock in words. By default it is on the latest statement's tables."""
        if not table and isinstance(self._statement, sa.ClauseElement):
            names = {part.name for part in visitors.iterate(self._statement) if isinstance(part, sa.TableClause)}
            table = " or ".join(sorted(names))
        on_table = f"on {table} " if table else ""
        return f"a lock {on_table}in {self.address.label}, which {holder} holds"

    @cached_property
    def _watch(self) -> Watch:
        watch = Watch(self.address.label, self.wait, self._lock_in_the_way)
        watch.start()
        return self._resources.enter_context(closing(watch))

    # Transactions and statements

    @contextmanager
    def _begun(self) -> Iterator[sa.Connection]:
        """Give the connection, in the open transaction or else in one that lasts for this block."""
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
        """Give the connection, for a statement. Outside `transaction()`, each use commits by itself."""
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
        """Return a dotted name, quoted for `Verbatim`, which escapes percent signs itself."""
        dialect = self._engine.dialect
        name = ".".join(dialect.identifier_preparer.quote(part) for part in parts if part)
        return name.replace("%%", "%") if dialect.paramstyle in ("format", "pyformat") else name
