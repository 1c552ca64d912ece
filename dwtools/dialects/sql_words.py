"""The names in SQL that no parser reads, such as the body of a stored function. Comments and texts are passed over."""

import re
from itertools import pairwise

from dwtools.dialects.session import TableName

_TOKEN = re.compile(
    r"""--[^\n]* | /\*.*?\*/ | '[^']*' | \$\w*\$  # a comment, a text, or the dollar quote around a body
    | ( "[^"]+" | `[^`]+` | \w+ | [(),;.] )""",
    re.DOTALL | re.VERBOSE,
)
_BEFORE_TABLE = {"from", "join", "straight_join", "table"}
_MODIFIERS = {"only", "lateral"}
_AFTER_TABLES = {";", "select", "where", "group", "having", "order", "limit", "into", "loop", "end"}


def _tokens(sql: str) -> list[str]:
    """Return the words, quoted names and punctuation, in lower case."""
    return [token.casefold() for token in _TOKEN.findall(sql) if token]


def _unquoted(token: str) -> str:
    return token.strip('"`')


def words_in(sql: str) -> set[str]:
    return set(map(_unquoted, _tokens(sql)))


def called_in(sql: str, as_fields: bool = False) -> set[str]:
    """Return the names that are followed by a bracket or, with `as_fields`, those that follow a dot."""
    pairs = pairwise(_tokens(sql))
    if as_fields:
        return {_unquoted(name) for before, name in pairs if before == "."}
    return {_unquoted(name) for name, after in pairs if after == "("}


def maybe_tables(sql: str) -> list[TableName]:
    """Return each name that stands where a table's could."""
    tokens = _tokens(sql)
    found = []
    is_in_from = [False]  # at each depth of brackets
    expects_table = False
    for position, token in enumerate(tokens):
        if token == "(":
            is_in_from.append(expects_table)
        elif token == ")" and len(is_in_from) > 1:
            is_in_from.pop()
            expects_table = False
        elif token == ",":
            expects_table = is_in_from[-1]
        elif token in _BEFORE_TABLE or token in _AFTER_TABLES:
            expects_table = token in _BEFORE_TABLE
            is_in_from[-1] = expects_table
        elif expects_table and token not in _MODIFIERS:
            found.append(_name_at(tokens, position))
            expects_table = False
    return found


def _name_at(tokens: list[str], start: int) -> TableName:
    """Return the last two parts of the dotted name that starts at a token."""
    end = start
    while tokens[end + 1 : end + 2] == ["."] and end + 2 < len(tokens):
        end += 2
    return TableName(_unquoted(tokens[end]), _unquoted(tokens[end - 2]) if end > start else None)
