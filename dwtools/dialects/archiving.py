"""What a backup and a restore must know of each engine."""

import sqlalchemy as sa

from dwtools.dialects.session import Session, TableName


def _engine(session: Session) -> str:
    return session.address.url.get_backend_name()


def has_schemas(session: Session) -> bool:
    return _engine(session) != "sqlite"


def own_schemas(session: Session) -> list[str]:
    """Those beside the default one that are part of this database. MySQL's and Oracle's are other people's."""
    if _engine(session) in ("mysql", "oracle"):
        return []
    system = {"information_schema", *(["sys"] if _engine(session) == "mssql" else [])}
    return [name for name in session.schemas() if name.lower() not in system and name != session.default_schema()]


def was_rewritten(session: Session, table: TableName) -> bool:
    """Whether a table was altered or truncated since the snapshot began, to which it would then seem empty."""
    if _engine(session) != "postgresql":
        return False
    sql = """SELECT relfilenode <> pg_relation_filenode(c.oid) FROM pg_class c
        JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = :schema AND relname = :name"""
    schema = table.schema or session.default_schema()
    return bool(session.scalar(sa.text(sql).bindparams(schema=schema, name=table.name)))


def drop_table(session: Session, table: TableName) -> None:
    session.execute(sa.schema.DropTable(sa.Table(table.name, sa.MetaData(), schema=table.schema)))


def limit_memory(workspace: Session, megabytes: int | None) -> None:
    """Make a workspace of its own spill to disk early, or with None as late as usual."""
    limit = f"SET memory_limit = '{megabytes}MB'; SET threads = 2" if megabytes else "RESET memory_limit"
    workspace.execute(sa.text(limit))
