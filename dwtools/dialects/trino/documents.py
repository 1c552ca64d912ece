"""JSON, lists and maps. The ledger stores this JSON, so it is spelled byte for byte as the embedded workspace does.

Trino promises no order of a map's entries, so they are always taken in the order of their keys.
"""

import json
from collections.abc import Callable, Sequence

from dwtools.core import types
from dwtools.dialects.trino.casts import cast, mixed
from dwtools.dialects.trino.terms import MAP, TEXTS, Nested, Term, let, type_sql
from dwtools.dialects.trino.types import literal
from dwtools.dialects.workspace import NotPortableError

_STRING = r'"(?:[^"\\]|\\.)*"'
_MOST = 200  # items in one ARRAY[...], of which Trino allows 254


def array(items: Sequence[object]) -> str:
    chunks = [f"ARRAY[{', '.join(map(str, items[i : i + _MOST]))}]" for i in range(0, len(items), _MOST)]
    return chunks[0] if len(chunks) == 1 else f"flatten({array(chunks)})"


def _quoted(text: object) -> str:
    """Return SQL for text as a JSON string. Trino's own would also escape the characters beyond U+FFFF."""
    escaped = """regexp_extract(json_format(CAST(odd[1] AS json)), '"(.*)"', 1)"""
    return rf"""('"' || regexp_replace({text}, '(["\\\x00-\x1f])', odd -> {escaped}) || '"')"""


def _to_json(term: Term) -> Term:
    if term.type == TEXTS:
        items = f"transform({term}, item -> coalesce({_quoted('item')}, 'null'))"
        return Term(f"('[' || array_join({items}, ',') || ']')", types.TEXT)
    if term.type == MAP:

        def members(map: str) -> str:
            value = f"coalesce({_quoted(f'{map}[name]')}, 'null')"
            return f"transform(array_sort(map_keys({map})), name -> {_quoted('name')} || ':' || {value})"

        return Term(f"('{{' || array_join({let(term, members)}, ',') || '}}')", types.TEXT)
    if term.type not in (types.TEXT, types.INTEGER, types.BOOLEAN, types.UNKNOWN):
        raise NotPortableError(f"it spells {type_sql(term.type)} differently in JSON")
    return Term(_quoted(term), types.TEXT) if term.type == types.TEXT else cast(term, types.TEXT)


def _json_array(*terms: Term) -> Term:
    return Term(f"('[' || array_join({array([_to_json(term) for term in terms])}, ',', 'null') || ']')", types.TEXT)


def _json_object(*terms: Term) -> Term:
    members = [
        f"{literal(json.dumps(name.constant, ensure_ascii=False) + ':')} || coalesce({_to_json(value)}, 'null')"
        for name, value in zip(terms[::2], terms[1::2], strict=True)
    ]
    return Term(f"('{{' || array_join({array(members or ['NULL'])}, ',') || '}}')", types.TEXT)


def _json_transform(text: Term, shape: Term) -> Term:
    if not (type := {'"MAP(VARCHAR, VARCHAR)"': MAP, '["VARCHAR"]': TEXTS}.get(shape.constant)):
        raise NotPortableError("it reads JSON only as a map or a list of texts")
    return Term(f"CAST(json_parse({cast(text, types.TEXT)}) AS {type_sql(type)})", type)


def _json_merge_patch(flat: Term, patch: Term) -> Term:
    """Merge an object of scalars with a constant one of texts, whose members go last."""
    given = {
        json.dumps(n, ensure_ascii=False) + ":": json.dumps(v, ensure_ascii=False)
        for n, v in json.loads(patch.constant).items()
    }
    members = f"regexp_extract_all({cast(flat, types.TEXT)}, '{_STRING}:(?:{_STRING}|[^,}}]*)')"
    is_kept = " AND ".join(f"NOT starts_with(member, {literal(name)})" for name in given)
    added = array([f"VARCHAR {literal(name + value)}" for name, value in given.items()])
    return Term(f"('{{' || array_join(filter({members}, member -> {is_kept}) || {added}, ',') || '}}')", types.TEXT)


def _list_value(*terms: Term) -> Term:
    items = mixed(terms or [Term("NULL", types.UNKNOWN)])
    if items[0].type == types.UNKNOWN:
        items = [cast(item, types.TEXT) for item in items]
    type = Nested("list", (items[0].type,))
    return Term(array(items) if terms else f"CAST(ARRAY[] AS {type_sql(type)})", type)


def item_of(items: Term) -> types.Type | Nested:
    if not isinstance(items.type, Nested) or items.type.kind != "list":
        raise NotPortableError(f"{type_sql(items.type)} is no list")
    return items.type.parts[0]


def _list_filter(items: Term, test: Term) -> Term:
    if test.constant != "lambda n: n IS NOT NULL":
        raise NotPortableError("it filters lists only for NULL")
    return Term(f"filter({items}, item -> item IS NOT NULL)", items.type)


def _list_sort(items: Term) -> Term:
    if item_of(items) not in (types.TEXT, Nested("row", (types.TEXT, types.TEXT))):
        raise NotPortableError("it sorts only lists of text")
    return Term(f"array_sort({items})", items.type)


DOCUMENTS: dict[str, Callable[..., Term]] = {
    "to_json": _to_json,
    "json_array": _json_array,
    "json_object": _json_object,
    "json_transform": _json_transform,
    "json_merge_patch": _json_merge_patch,
    "row": lambda *parts: Term(f"ROW({', '.join(map(str, parts))})", Nested("row", tuple(p.type for p in parts))),
    "list_value": _list_value,
    "list_filter": _list_filter,
    "list_sort": _list_sort,
    "list_extract": lambda items, place: Term(f"element_at({items}, nullif({place}, 0))", item_of(items)),
    "len": lambda items: Term(f"cardinality({cast(items, TEXTS)})", types.INTEGER),
    "flatten": lambda lists: Term(f"flatten({lists})", item_of(lists)),
    "map_from_entries": lambda entries: Term(f"CAST(map_from_entries({entries}) AS {type_sql(MAP)})", MAP),
    "map_values": lambda map: Term(let(map, lambda m: f"transform(array_sort(map_keys({m})), k -> {m}[k])"), TEXTS),
}
