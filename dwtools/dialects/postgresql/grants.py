"""Who may read or change each table of a PostgreSQL database, from its catalog."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dwtools.core.errors import ConfigError
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Verbatim

PUBLIC = "PUBLIC"
Action = Literal["read", "change"]

_ACTIONS: dict[str, Action] = {"SELECT": "read"}
_ACTIONS |= dict.fromkeys(("INSERT", "UPDATE", "DELETE", "TRUNCATE"), "change")
_TABLES = """WITH tables AS (
    SELECT c.oid, relname, relowner, relacl, relnamespace, nspname, nspowner
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname <> 'information_schema' AND left(nspname, 3) <> 'pg_') """
_COLUMNS = f"""{_TABLES} SELECT oid, nspname, relname, relnamespace, relowner, nspowner,
    ARRAY(SELECT attname::text FROM pg_attribute
        WHERE attrelid = oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
    FROM tables ORDER BY nspname, relname"""
_GRANTS = f"""{_TABLES} SELECT oid, grantee, privilege_type, NULL
    FROM tables, aclexplode(relacl) WHERE grantee <> relowner
    UNION ALL SELECT oid, grantee, privilege_type, attname::text
    FROM tables JOIN pg_attribute ON attrelid = oid AND NOT attisdropped, aclexplode(attacl)"""
_ROLES = """SELECT oid, rolname, rolsuper, rolcanlogin AND has_database_privilege(oid, current_database(), 'CONNECT')
    FROM pg_roles ORDER BY rolname"""
# Before version 16, every member of a role may SET ROLE to it.
_MEMBERS = """SELECT m.oid, r.oid, pg_has_role(m.oid, r.oid, 'USAGE'),
    pg_has_role(m.oid, r.oid,
        CASE WHEN current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END)
    FROM pg_roles m, pg_roles r WHERE m.oid <> r.oid AND NOT m.rolsuper AND pg_has_role(m.oid, r.oid, 'MEMBER')"""
_USAGE = """SELECT r.oid, n.oid FROM pg_roles r, pg_namespace n WHERE has_schema_privilege(r.oid, n.oid, 'USAGE')
    UNION ALL SELECT 0, oid FROM pg_namespace WHERE has_schema_privilege('public', oid, 'USAGE')"""
# Each table, a parent or view that shows its rows, the columns shown, and whether it passes changes on.
# The catalog does not say which table a view's whole-row reference is to, so there all columns count.
_OUTER = """SELECT inhrelid, inhparent, 'parent', ARRAY(SELECT attname::text FROM pg_attribute
        WHERE attrelid = inhparent AND attnum > 0 AND NOT attisdropped), true FROM pg_inherits
    UNION ALL SELECT refobjid, v.oid, 'view', array_remove(array_agg(DISTINCT attname::text), NULL),
        pg_relation_is_updatable(v.oid, false) <> 0
    FROM pg_class v JOIN pg_rewrite r ON ev_class = v.oid AND ev_type = '1'
    JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass
    LEFT JOIN pg_attribute ON attrelid = refobjid AND attnum > 0 AND NOT attisdropped
        AND (attnum = refobjsubid OR strpos(ev_action::text, 'varattno 0 ') > 0)
    WHERE refobjid <> v.oid AND v.oid >= 16384 AND NOT EXISTS (SELECT FROM pg_options_to_table(v.reloptions)
        WHERE CASE WHEN option_name = 'security_invoker' THEN option_value::boolean END)
    GROUP BY refobjid, v.oid ORDER BY 1, 2"""


@dataclass(frozen=True)
class Right:
    """One way in which a role can read or change a table."""

    role: str
    action: Action
    how: str  # such as "owner", "grant to analysts" or "superuser, after SET ROLE admin"
    columns: tuple[str, ...] = ()  # if it covers only these
    can_log_in: bool = True
    through: str = ""  # the parent or view on which it is held, if not on the table itself
    is_public: bool = False  # the role has it only as every role does


@dataclass(frozen=True)
class TableRights:
    """A table or view, with every right that a role has on it."""

    name: TableName
    columns: tuple[str, ...]
    rights: tuple[Right, ...]


class _Way(NamedTuple):
    """A right, before it is known which roles have it."""

    action: Action
    how: str
    columns: tuple[str, ...] = ()
    is_public: bool = False


class _Outer(NamedTuple):
    """A parent or a view, through which a table's rows can be reached."""

    oid: int
    kind: str  # "parent" or "view"
    columns: list[str]  # the table's, that it shows
    passes_changes: bool


_Grants = dict[tuple[int, Action], set[str | None]]  # the columns, by grantee and action. None is the whole table.


def rights_in(session: Session) -> list[TableRights]:
    """Return every table and view of a database, with the rights on it."""
    if session.backend != "postgresql":
        others = "whoever can open its file can read it" if session.address.path else "ask its own catalog"
        raise ConfigError(
            f"{session.address.label} is not a PostgreSQL database, and dwtools lists no other's roles: {others}."
        )
    roles = _Roles.read(session)
    home = session.default_schema()
    grants = _read_grants(session)
    found = {}
    for table, schema, name, namespace, owner, schema_owner, columns in session.fetch(Verbatim(_COLUMNS)):
        held = _held_directly(owner, schema_owner, grants[table], columns)
        rights = tuple(roles.rights(held, namespace))
        found[table] = TableRights(TableName(name, None if schema == home else schema), tuple(columns), rights)
    outer: dict[int, list[_Outer]] = defaultdict(list)
    for table, other, kind, columns, passes_changes in session.fetch(Verbatim(_OUTER)):
        if other in found:
            outer[table].append(_Outer(other, kind, columns, passes_changes))
    return [replace(each, rights=_with_outer(table, found, outer, ())) for table, each in found.items()]


def _read_grants(session: Session) -> dict[int, _Grants]:
    """Return the grants on each table, by its object id."""
    grants: dict[int, _Grants] = defaultdict(lambda: defaultdict(set))
    for table, grantee, privilege, column in session.fetch(Verbatim(_GRANTS)):
        if privilege in _ACTIONS:
            grants[table][grantee, _ACTIONS[privilege]].add(column)
    return grants


def _held_directly(owner: int, schema_owner: int, grants: _Grants, columns: list[str]) -> dict[int, list[_Way]]:
    """Return each role's rights on a table as an owner or a grantee, before any is inherited."""
    held: dict[int, list[_Way]] = defaultdict(list)
    held[owner] += [_Way("read", "owner"), _Way("change", "owner")]
    if schema_owner != owner:
        held[schema_owner].append(_Way("change", "schema owner"))  # it may drop the table
    for (grantee, action), granted in sorted(grants.items()):
        only = () if None in granted else tuple(column for column in columns if column in granted)
        held[grantee].append(_Way(action, "grant", only))
    return held


def _with_outer(
    table: int, found: dict[int, TableRights], outer: dict[int, list[_Outer]], seen: tuple[int, ...]
) -> tuple[Right, ...]:
    """Return a table's own rights, and those that its parents and views add."""
    own = found[table]
    rights = list(own.rights)
    for other in outer[table]:
        if other.oid in seen:
            continue
        whole = {(right.role, right.action) for right in rights if not right.columns}
        for right in _with_outer(other.oid, found, outer, (*seen, table)):
            columns = _columns_reached(own, other, right)
            if columns and (right.role, right.action) not in whole:
                through = right.through or f"the {other.kind} {found[other.oid].name}"
                rights.append(replace(right, columns=() if columns == own.columns else columns, through=through))
    return tuple(dict.fromkeys(rights))


def _columns_reached(table: TableRights, other: _Outer, right: Right) -> tuple[str, ...]:
    """Return the columns of a table that a right on its parent or view reaches."""
    if right.action == "change" and not other.passes_changes:
        return ()
    shown = tuple(name for name in table.columns if name in other.columns)
    if other.kind == "parent" and right.columns:  # only a parent's columns are sure to have the same names
        return tuple(name for name in shown if name in right.columns)
    return shown


@dataclass(frozen=True)
class _Roles:
    """A server's roles, by their object ids. PUBLIC is 0."""

    names: dict[int, str]
    superusers: set[int]
    logins: set[int]
    usage: set[tuple[int, int]]  # each role, with each schema that it may use
    inherited: dict[int, list[int]]  # whose rights each has: its own, PUBLIC's, and those of roles that it is in
    settable: dict[int, list[int]]  # what each may SET ROLE to

    @classmethod
    def read(cls, session: Session) -> "_Roles":
        rows = [(0, PUBLIC, False, True), *session.fetch(Verbatim(_ROLES))]
        names = {role: name for role, name, _, _ in rows}
        superusers = {role for role, _, is_super, _ in rows if is_super}
        logins = {role for role, _, _, can_log_in in rows if can_log_in}
        usage = set(session.fetch(Verbatim(_USAGE)))
        inherited = {role: list(dict.fromkeys([role, 0])) for role in names}
        settable: dict[int, list[int]] = {role: [] for role in names}
        for member, role, inherits, may_set in session.fetch(Verbatim(_MEMBERS)):
            if inherits:
                inherited[member].append(role)
            if may_set:
                settable[member].append(role)
        return cls(names, superusers, logins, usage, inherited, settable)

    def rights(self, held: dict[int, list[_Way]], schema: int) -> Iterator[Right]:
        """Yield every role's rights on one table: as itself, and then whatever SET ROLE adds."""
        ways = {role: list(self._ways(role, held, schema)) for role in self.names}
        for role, name in self.names.items():
            found = list(ways[role])
            for other in self.settable[role]:
                had = {(way.action, way.columns) for way in found if not way.is_public}
                found += [
                    way._replace(how=f"{way.how}, after SET ROLE {self.names[other]}")
                    for way in ways[other]
                    if not {(way.action, way.columns), (way.action, ())} & had and way not in ways[role]
                ]
            if not name.startswith("pg_"):  # those that are built in matter only through their members
                for way in found:
                    yield Right(name, way.action, way.how, way.columns, role in self.logins, is_public=way.is_public)

    def _ways(self, role: int, held: dict[int, list[_Way]], schema: int) -> Iterator[_Way]:
        """Yield what a role can do as itself."""
        if role in self.superusers:
            yield from (_Way("read", "superuser"), _Way("change", "superuser"))
        elif (role, schema) in self.usage:
            for other in self.inherited[role]:
                name = self.names[other]
                if name in ("pg_read_all_data", "pg_write_all_data"):
                    yield _Way("read" if name == "pg_read_all_data" else "change", name)
                for way in held.get(other, ()):
                    if other == role:
                        yield way
                    else:
                        link = "to" if way.how == "grant" else "through"
                        yield way._replace(how=f"{way.how} {link} {name}", is_public=other == 0)
