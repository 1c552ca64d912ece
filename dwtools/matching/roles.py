"""Each column's role in matching: as the user gives it, else as its name says, else as its values show."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import find
from dwtools.core.types import Column, Kind
from dwtools.matching.exact import folded
from dwtools.matching.name_roles import heading_words, is_of_goods, role_by_heading
from dwtools.matching.options import DedupeOptions, Role
from dwtools.matching.records import N, Records
from dwtools.matching.value_roles import Sample, roles_by_values
from dwtools.matching.vocabulary import TITLES

_SAMPLED = 1000
_MANY = (
    "address",
    "email",
    "phone",
    "identifier",
    "surname",
    "sex",
    "ignore",
)  # the roles that several columns can share
_PERSONAL = ("name", "given_name", "middle_name", "surname", "suffix", "birth_date", "age", "sex")
_PLAIN = ("name", "display name", "nom", "nombre", "nome", "naam", "namn")  # which anything may have
_UNMATCHED = (Kind.BOOLEAN, Kind.BINARY, Kind.TIME)


def find_roles(records: Records, options: DedupeOptions) -> dict[str, Role]:
    """The columns to match on, in the table's order."""
    if options.match is False:
        return {}
    given = {records.column(name, "match").name: role for name, role in options.match.items()}
    for role in dict.fromkeys(given.values()):
        if role not in _MANY and len(names := [name for name in given if given[name] == role]) > 1:
            raise ConfigError(
                f"match= gives the role {role!r} to both {names[0]!r} and {names[1]!r}. Keep one.",
                option="match",
                value=role,
            )
    spoken_for = [*given, *filter(None, (options.updated, options.source_column))]
    free = [c for c in records.attributes if not find(c.name, spoken_for) and c.type.kind not in _UNMATCHED]
    samples = _samples(records, free)

    found = dict(given)
    unnamed = {}
    for name, sample in sorted(
        samples.items(), key=lambda each: ("contact" in heading_words(each[0]), -each[1].filled)
    ):
        if sample.share(rf"({TITLES})\.?") >= 0.8:
            found[name] = "sex"
        elif (named := role_by_heading(name)) is None:
            unnamed[name] = sample
        elif sample.filled and (named in _MANY or named not in found.values()):
            found[name] = named
    is_told = bool(set(found.values()) & set(_PERSONAL) - {"name"} or {"name", "company"} & set(given.values()))
    labels = [name for name, role in found.items() if role == "name" and heading_words(name) in _PLAIN]
    _settle_name(found, given, samples)
    order = [column.name for column in records.columns]
    sniffed = roles_by_values({n: samples[n] for n in samples if n in unnamed}, found, order)
    found |= sniffed
    labels = [name for name in (*labels, *sniffed) if name not in given and found[name] in ("name", "surname")]
    if not is_told and len(labels) == 1 and _names_things(samples[labels[0]], found, order):
        found = {name: role for name, role in found.items() if role not in (*_PERSONAL, "company")}
        found[labels[0]] = "company"
    dropped = _of_another_entity(found, samples)
    return {n: found[n] for n in order if found.get(n, "ignore") != "ignore" and (n in given or n not in dropped)}


def _samples(records: Records, columns: Sequence[Column]) -> dict[str, Sample]:
    if not columns:
        return {}
    texts = [records.text(column) for column in columns]
    workspace = records.workspace
    (counts,) = workspace.fetch(sa.select(*(sa.func.count(v) for text in texts for v in (text, text.distinct()))))
    # By a hash, since sources may alternate or follow one another.
    is_sampled = sa.func.hash(records.rows.c[N]).op("%")(records.count // _SAMPLED + 1) == 0
    some = workspace.keep(sa.select(*(t.label(f"c{i}") for i, t in enumerate(texts))).where(is_sampled))
    rows = workspace.fetch(sa.select(*map(folded, some.c)))
    return {
        column.name: Sample([row[i] for row in rows if row[i]], counts[2 * i], counts[2 * i + 1])
        for i, column in enumerate(columns)
    }


def _settle_name(found: dict[str, Role], given: Mapping[str, Role], samples: Mapping[str, Sample]) -> None:
    """A column called just "name" may be a firm's, or the half of a person's that no other column has."""
    for name in [name for name, role in found.items() if role == "name" and name not in given]:
        halves = {"given_name", "surname"} & set(found.values())
        sample = samples[name]
        has_contact = any("contact" in heading_words(other) for other in samples if role_by_heading(other) == "name")
        is_firms = sample.is_firms or (has_contact and "contact" not in heading_words(name))
        if is_firms and "company" not in found.values():
            found[name] = "company"
        elif len(halves) == 2:
            found[name] = "ignore"
        elif sample.phrases < 0.5:
            is_given = halves == {"surname"} or (not halves and sample.among("given_names") > 0.3)
            found[name] = "given_name" if is_given else "surname"
        elif halves and heading_words(name) != "name" and " " not in heading_words(name):  # as "nombre" is
            found[name] = "surname" if "given_name" in halves else "given_name"


def _names_things(names: Sample, found: Mapping[str, Role], columns: Sequence[str]) -> bool:
    """Such as products or places, whose names must agree as a whole, as those of firms must."""
    is_personal = bool({"given_name", "birth_date", "age", "sex", "company"} & set(found.values()))
    return names.share(r".*\d.*") >= 0.2 or any(map(is_of_goods, columns)) or (names.is_foreign and not is_personal)


def _of_another_entity(found: Mapping[str, Role], samples: Mapping[str, Sample]) -> set[str]:
    """A table with both is of firms if its people are only their contacts or are few, and otherwise of people."""
    firms = {name for name, role in found.items() if role == "company"}
    people = {name for name, role in found.items() if role in _PERSONAL}
    if not (firms and people):
        return set()
    if not firms <= samples.keys():  # the user named it
        return people
    filled = min(samples[firm].filled for firm in firms)
    is_lesser = (
        name in samples and filled >= (0.8 if "contact" in heading_words(name) else 2) * samples[name].filled
        for name in people
    )
    return people if all(is_lesser) else firms
