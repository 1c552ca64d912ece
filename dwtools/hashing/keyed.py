"""Keyed hashes of single values: HMAC-SHA-256 of their canonical text. Users store these, so it cannot change."""

import hashlib
import hmac
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError
from dwtools.core.names import is_ours
from dwtools.core.types import DATES, NUMBERS, TEXT, UNKNOWN, Column, Type
from dwtools.dialects import Expression, Raw, Workspace, canonical, is_undecoded, long_number, workspace_for
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.conversion.text import ParseFormat, Spelling
from dwtools.tables.frame import Frame, from_pandas
from dwtools.tables.staged import BAD_KEY, NUMBER, REASON, RECORD, Staged

VARIABLE = "DWTOOLS_HASH_KEY"
_MISFIT = "unreadable:"  # starts the hash of a value that does not fit its declared type
_SHORTEST = 32
_BLOCK = 64


@dataclass(frozen=True)
class Secret:
    key: bytes = field(repr=False)

    @classmethod
    def read(cls, subject: str) -> "Secret":
        """Return the secret in the environment. `subject` names what needs it, for the error if it is missing."""
        key = os.environ.get(VARIABLE, "")
        if len(key) < _SHORTEST:
            raise ConfigError(
                f"{subject} needs a secret of at least {_SHORTEST} characters in the environment variable {VARIABLE}, "
                f"which is {'shorter' if key else 'not set'}. Set it to the warehouse's secret or, for a new "
                "warehouse, to the output of: openssl rand -hex 32",
                option="hashed",
            )
        return cls(key.encode(errors="surrogateescape"))

    def hash(self, text: str) -> str:
        return hmac.digest(self.key, text.encode(), "sha256").hex()

    @property
    def fingerprint(self) -> str:
        """A digest that tells one secret from another. Its message is no text, so it is no value's hash."""
        return hmac.digest(self.key, b"\xfffingerprint", "sha256").hex()[:16]

    @property
    def pads(self) -> pa.Table:
        """The padded keys, as data: SQL may be quoted in an error, or kept in a view."""
        key = (hashlib.sha256(self.key).digest() if len(self.key) > _BLOCK else self.key).ljust(_BLOCK, b"\0")
        return pa.table({name: [bytes(b ^ pad for b in key)] for name, pad in (("dw__in", 0x36), ("dw__out", 0x5C))})


def hash_value(value: Any) -> str | None:
    """Return what a load with `hashed=` stores for a value, so that whoever has the secret can look a person up."""
    return hash_as(value, None, ParseFormat())


def hash_as(value: Any, type: Type | None, parse_format: ParseFormat) -> str | None:
    """Return what a load with `hashed=` stores for a value, in a column with a declared type."""
    import pandas as pd

    secret = Secret.read("dw.hash_value")
    frame = Frame(from_pandas(pd.DataFrame({"value": pd.Series([value], dtype=object)})))
    with workspace_for() as workspace, frame.open(workspace) as reading:
        staged = reading.stage({"value": "value"})
        if type and isinstance(value, str):  # as a file's field is read
            table = workspace.keep(sa.select(staged.text(0).label("t0")), numbered=True)
            raw = Raw(table, (Column("value", UNKNOWN),))
            staged = replace(staged, raw=raw, spelling=Spelling(typed_by_people=True, given=parse_format))
        hashed, _ = hash_columns(staged, ["value"], {"value": type} if type else {}, parse_format, secret)
        found: str | None = workspace.scalar(sa.select(hashed.text(0)))
        return found


def hash_columns(
    staged: Staged, names: Sequence[str], declared: Mapping[str, Type], parse_format: ParseFormat, secret: Secret
) -> tuple[Staged, ParseFormat]:
    """Return the rows with hashes in place of these columns' values, and the parse format that those showed.

    A line that could not be split may have one of those values anywhere, so only a hash of the whole line is left.
    """
    workspace = staged.workspace
    raw = staged.raw.table
    chosen = staged.only({name: name for name in names})
    # No type is inferred, since another batch might show another.
    own = {column.name: TEXT if column.type == UNKNOWN else column.type for column in chosen.raw.columns}
    given = {name: type for name, type in declared.items() if name in own}
    with workspace.sweeping() as spare:
        pads = workspace.receive(secret.pads.schema, secret.pads.to_batches())
        parts: dict[str, Expression] = dict(raw.c.items())
        joined: sa.FromClause = raw.join(pads, sa.true())
        if own:
            stored = {name: type for name, type in own.items() if name not in given}
            typed = convert(chosen, declared=given, stored=stored, remembered=parse_format)
            joined = joined.join(typed.rows, typed.rows.c[NUMBER] == raw.c.rowid)
            parse_format = typed.parse_format
            for column in typed.columns:
                index = staged.names.index(column.name)
                parts.pop(f"t{index}", None)
                parts[f"v{index}"] = _hashed_column(typed, column, pads, is_declared=column.name in given)
        if REASON in parts:
            parts |= _hidden_if_unsplit(staged, parts, pads)
        select = sa.select(*(part.label(name) for name, part in parts.items())).select_from(joined)
        table = spare(workspace.keep(select.order_by(raw.c.rowid)))
    columns = tuple(Column(c.name, TEXT) if c.name in own else c for c in staged.raw.columns)
    return replace(staged, raw=replace(staged.raw, table=table, columns=columns)), parse_format


def _hmac(text: Expression, pads: sa.FromClause) -> Expression:
    inner = func.unhex(func.sha256(pads.c.dw__in.op("||")(func.encode(text))))
    return func.sha256(pads.c.dw__out.op("||")(inner))


def _hashed_column(typed: Typed, column: Column, pads: sa.FromClause, is_declared: bool) -> Expression:
    """Return a column's hashes. That of a value that does not fit a declared type, or is no text, is marked."""
    hashed = _hmac(_text(typed, column), pads)
    misfit = typed.misfits.get(column.name)
    if misfit is None:
        return hashed
    if not is_declared:
        misfit = sa.case((is_undecoded(misfit), misfit))
    marked = sa.literal(_MISFIT).op("||")(_hmac(misfit, pads))
    return func.coalesce(marked, hashed)


def _hidden_if_unsplit(staged: Staged, parts: Mapping[str, Expression], pads: sa.FromClause) -> dict[str, Expression]:
    """Return the parts of a row that change if its line could not be split: NULL for values, and the line's hash."""
    raw = staged.raw.table
    values = (f"{part}{i}" for i, name in enumerate(staged.names) if not is_ours(name) for part in "vt")
    hidden: dict[str, Expression] = {
        name: sa.case((raw.c[REASON].is_(None), parts[name])) for name in values if name in parts
    }
    if RECORD in parts:
        hidden[RECORD] = _hmac(raw.c[RECORD], pads)
    return hidden


def hold_misfits(workspace: Workspace, typed: Typed, names: Sequence[str], key: Sequence[str]) -> sa.FromClause:
    """Return the rows, with a reason in each that had a value that did not fit before it was hashed."""
    rows = typed.rows
    tests = {name: func.coalesce(func.starts_with(rows.c[name], _MISFIT), False) for name in names if name in rows.c}
    if not tests:
        return rows
    said = "The value in column {!r} does not fit its type or encoding. Correct it, or declare another type."
    reason = func.coalesce(rows.c[REASON], sa.case(*((test, said.format(name)) for name, test in tests.items())))
    is_bad = sa.or_(rows.c[BAD_KEY], *(test for name, test in tests.items() if name in key or not key))
    others = (column for column in rows.c if column.name not in (REASON, BAD_KEY))
    return workspace.view(sa.select(*others, reason.label(REASON), is_bad.label(BAD_KEY)))


def _text(typed: Typed, column: Column) -> Expression:
    """Return the text that is hashed. A value that does not fit the type that its source gives is taken as spelled."""
    text = canonical(typed.rows.c[column.name], column.type)
    if column.type.kind in DATES:  # so that a date in a file's text hashes as one in a database does
        text = func.regexp_replace(text, " 00:00:00$", "")
    if (misfit := typed.misfits.get(column.name)) is None:
        return text
    return func.coalesce(long_number(misfit) if column.type.kind in NUMBERS else None, misfit, text)
