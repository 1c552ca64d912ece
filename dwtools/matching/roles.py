"""Each column's role in matching: as the user gives it, else as its name says, else as its values show."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import find
from dwtools.core.types import Column, Kind
from dwtools.matching.exact import normalized
from dwtools.matching.heading_roles import heading_words, is_of_goods, role_by_heading
from dwtools.matching.options import DedupeOptions, Role
from dwtools.matching.records import N, Records
from dwtools.matching.value_roles import Sample, roles_by_values
from dwtools.matching.vocabulary import TITLES

_SAMPLED = 1000
_MANY = ("address", "email", "phone", "identifier", "surname", "sex", "ignore")  # several columns can share these
_PERSONAL = ("name", "given_name", "middle_name", "surname", "suffix", "birth_date", "age", "sex")
_PLAIN = ("name", "display name", "nom", "nombre", "nome", "naam", "namn")  # which anything may have
_UNMATCHED = (Kind.BOOLEAN, Kind.BINARY, Kind.TIME)


def find_roles(records: Records, options: DedupeOptions) -> dict[str, Role]:
    """Return the columns to match on, in the table's order."""
    if options.match is False:
        return {}
    order = [column.name for column in records.columns]
    given = _given_roles(records, options.match)
    samples = _samples(records, _free_columns(records, options, given))

    found, unnamed = _roles_by_headings(samples, given)
    is_entity_known = _tells_entity(found, given)
    plain_names = [name for name, role in found.items() if role == "name" and heading_words(name) in _PLAIN]
    _settle_name(found, given, samples)
    by_values = roles_by_values(unnamed, found, order)
    found |= by_values
    if not is_entity_known:
        guessed = [name for name in (*plain_names, *by_values) if name not in given]
        found = _as_things(found, guessed, samples, order)

    dropped = _of_another_entity(found, samples) - given.keys()
    return {name: found[name] for name in order if found.get(name, "ignore") != "ignore" and name not in dropped}


def _given_roles(records: Records, match: Mapping[str, Role]) -> dict[str, Role]:
    """Return the roles in `match=`, by the columns' own names."""
    given = {records.column(name, "match").name: role for name, role in match.items()}
    for role in dict.fromkeys(given.values()):
        names = [name for name in given if given[name] == role]
        if role not in _MANY and len(names) > 1:
            raise ConfigError(
                f"match= gives the role {role!r} to both {names[0]!r} and {names[1]!r}. Keep one.",
                option="match",
                value=role,
            )
    return given


def _free_columns(records: Records, options: DedupeOptions, given: Mapping[str, Role]) -> list[Column]:
    """Return the columns whose roles are to be detected."""
    taken = [*given, *filter(None, (options.updated, options.source_column))]
    return [c for c in records.attributes if not find(c.name, taken) and c.type.kind not in _UNMATCHED]


def _roles_by_headings(
    samples: Mapping[str, Sample], given: Mapping[str, Role]
) -> tuple[dict[str, Role], dict[str, Sample]]:
    """Return the `given` roles with those that headings tell, and the columns whose headings tell nothing.

    Of two columns with one role, the fuller gets it, and a contact's comes last.
    """
    found = dict(given)
    unnamed = set()
    for name in sorted(samples, key=lambda name: ("contact" in heading_words(name), -samples[name].filled)):
        sample = samples[name]
        if sample.share(rf"({TITLES})\.?") >= 0.8:  # titles such as Mrs
            found[name] = "sex"
        elif (role := role_by_heading(name)) is None:
            unnamed.add(name)
        elif sample.filled and (role in _MANY or role not in found.values()):
            found[name] = role
    return found, {name: sample for name, sample in samples.items() if name in unnamed}


def _tells_entity(found: Mapping[str, Role], given: Mapping[str, Role]) -> bool:
    """Return whether the headings, or the user, have said that the table is of people or of firms."""
    is_personal = any(role in _PERSONAL and role != "name" for role in found.values())
    return is_personal or any(role in ("name", "company") for role in given.values())


def _as_things(
    found: dict[str, Role], guessed: Sequence[str], samples: Mapping[str, Sample], order: Sequence[str]
) -> dict[str, Role]:
    """Return the roles with the one `guessed` name as a firm's, and no personal roles, if it names things."""
    names = [name for name in guessed if found[name] in ("name", "surname")]
    if len(names) != 1 or not _names_things(samples[names[0]], found, order):
        return found
    kept: dict[str, Role] = {name: role for name, role in found.items() if role not in (*_PERSONAL, "company")}
    kept[names[0]] = "company"
    return kept


def _samples(records: Records, columns: Sequence[Column]) -> dict[str, Sample]:
    if not columns:
        return {}
    texts = [records.text(column) for column in columns]
    workspace = records.workspace
    (counts,) = workspace.fetch(sa.select(*(sa.func.count(v) for text in texts for v in (text, text.distinct()))))
    # By a hash, since sources may alternate or follow one another.
    is_sampled = sa.func.hash(records.rows.c[N]).op("%")(records.count // _SAMPLED + 1) == 0
    some = workspace.keep(sa.select(*(t.label(f"c{i}") for i, t in enumerate(texts))).where(is_sampled))
    rows = workspace.fetch(sa.select(*map(normalized, some.c)))
    return {
        column.name: Sample([row[i] for row in rows if row[i]], counts[2 * i], counts[2 * i + 1])
        for i, column in enumerate(columns)
    }


def _settle_name(found: dict[str, Role], given: Mapping[str, Role], samples: Mapping[str, Sample]) -> None:
    """Correct the role of a column that is called just "name".

    It may be a firm's name, or the half of a person's that no other column has.
    """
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
    """Return whether the names are of things such as products or places. Those must agree whole, as firms' must."""
    is_personal = bool({"given_name", "birth_date", "age", "sex", "company"} & set(found.values()))
    return names.share(r".*\d.*") >= 0.2 or any(map(is_of_goods, columns)) or (names.is_foreign and not is_personal)


def _of_another_entity(found: Mapping[str, Role], samples: Mapping[str, Sample]) -> set[str]:
    """Return the columns to leave out of a table that has both firms and people.

    It is of firms if its people are only their contacts or are few, and otherwise of people.
    """
    firms = {name for name, role in found.items() if role == "company"}
    people = {name for name, role in found.items() if role in _PERSONAL}
    if not (firms and people):
        return set()
    if not firms <= samples.keys():  # the user named it
        return people
    filled = min(samples[firm].filled for firm in firms)
    for name in people:
        ratio = 0.8 if "contact" in heading_words(name) else 2
        if name not in samples or filled < ratio * samples[name].filled:
            return firms
    return people
