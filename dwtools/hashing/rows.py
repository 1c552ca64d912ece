"""`dw.row_hash`."""

from collections.abc import Sequence
from typing import Any, Literal

import sqlalchemy as sa

from dwtools.config.options import Names, Options
from dwtools.core.names import is_ours, resolve
from dwtools.hashing.encoding import encode
from dwtools.tables import Snapshot, Table, as_table
from dwtools.tables.database import workspace_near
from dwtools.tables.sensitive import marked, naming, sensitive_in
from dwtools.tables.table import check_names

HASH = "dw_hash"


class _HashOptions(Options):
    key: Names | None
    columns: Names | None
    algorithm: Literal["sha1", "md5", "sha256"]


def row_hash(
    source: Any,
    *,
    key: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    algorithm: Literal["sha1", "md5", "sha256"] = "sha1",
) -> Table:
    """Return each row's key and its `dw_hash`, in hex. Equal rows have equal hashes, from any engine or file.

    The hash covers `columns`: by default all, the key among them, but for those that dwtools added.
    """
    table = as_table(source)
    options = _HashOptions.check(table.label, {"key": key, "columns": columns, "algorithm": algorithm})
    with naming([table]), workspace_near(table) as workspace:
        with table.open(workspace, in_place=True) as reading:
            check_names(table.label, reading.names)
            sensitive = sensitive_in(table, reading.remote[0] if reading.remote else None)
            if options.key is None:
                keys = reading.usual_key
            else:
                keys = [resolve(name, reading.names, "key", table.label) for name in options.key]
            named = [resolve(name, reading.names, "columns", table.label) for name in options.columns or ()]
            hashed = named or [name for name in reading.names if not is_ours(name)]
            staged = reading.stage({name: name for name in (*keys, *hashed)})
        typed = table.examine(staged, key=keys)
        by_name = {column.name: column for column in typed.columns}
        text = encode(workspace, [(by_name[n], typed.rows.c[n], typed.misfits.get(n)) for n in dict.fromkeys(hashed)])
        shown = (typed.whole(workspace, by_name[name])[0].label(name) for name in dict.fromkeys(keys))
        select = sa.select(*shown, getattr(sa.func, options.algorithm)(text).label(HASH)).select_from(typed.rows)
        return marked(Snapshot.take(workspace, select, f"hashes of {table.label}"), sensitive)
