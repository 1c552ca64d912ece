"""What a column's values say of its role, where its name says nothing."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from dwtools.matching.options import Role
from dwtools.matching.vocabulary import LEGAL_FORMS, STREET_WORDS, listed, words_of

_YEAR = r"(?:18|19|20)\d\d"
_DATE = (
    rf"{_YEAR}[-/.]?[01]\d[-/.]?[0-3]\d|{_YEAR}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]+(\d\d?|[a-z]+)[-/. ]+{_YEAR}|"
    rf"[a-z]+\.? \d\d?,? {_YEAR}|[0-3]\d[0-3]\d{_YEAR}"
)
_SSN = r"\d{3}-\d\d-\d{4}"
_PHONE = r"(?=(\D*\d){7})([+(0][-+()\d ./]+|\d+([- ]\d+)+|\d+(\.\d+){2,})( ?(x|ext)\.? ?\d+)?"
_POSTCODE = r"\d{4,5}(-\d{4})?|[a-z]{1,2}\d[a-z\d]? ?\d[a-z]{2}|[a-z]\d[a-z] ?\d[a-z]\d|\d{4} ?[a-z]{2}"
_STREET = rf".+\b({STREET_WORDS})\b.*|({STREET_WORDS}) .+|.*(strasse|straße|str\.|weg|straat) \d.*|\d+\w?,? [^\W\d]+ .+"
_YOUNGEST = 2008  # a column whose dates are nearly all later is one of events


@dataclass(frozen=True)
class Sample:
    values: Sequence[str]  # in lower case, without placeholders
    filled: int  # in the whole column
    distinct: int

    def share(self, pattern: str) -> float:
        fits = re.compile(pattern).fullmatch
        return sum(bool(fits(value)) for value in self.values) / max(len(self.values), 1)

    @cached_property
    def words(self) -> list[list[str]]:
        return [words for value in self.values if (words := words_of(value))]

    def among(self, vocabulary: str) -> float:
        return sum("".join(words) in listed(vocabulary) for words in self.words) / max(len(self.words), 1)

    @cached_property
    def phrases(self) -> float:
        return sum(len(words) > 1 for words in self.words) / max(len(self.words), 1)

    @cached_property
    def full_names(self) -> float:
        given = listed("given_names")
        family = listed("surnames")
        named = (len(w) > 1 and bool({*w[:2], w[-1]} & given or {w[0], w[-1]} & family) for w in self.words)
        return sum(named) / max(len(self.words), 1)

    @property
    def is_firms(self) -> bool:
        return self.share(rf".+\b({LEGAL_FORMS})\.?") >= 0.3

    @property
    def is_foreign(self) -> bool:
        """To the lists of names, although it is written in their letters."""
        known = max(self.full_names, self.among("given_names"), self.among("surnames"))
        return known < 0.15 and self.share("[a-z].*") > 0.5

    @property
    def year(self) -> int:
        """One of the earliest."""
        years = sorted(int(found[0]) for value in self.values if (found := re.search(_YEAR, value))) or [9999]
        return years[len(years) // 10]


def _by_shape(sample: Sample) -> Role | None:
    if sample.share(r"\S+@\S+") >= 0.5:
        return "email"
    if sample.share(rf"({_DATE})( 00:00:00)?") >= 0.6:
        return "birth_date" if sample.year <= _YOUNGEST else "ignore"
    if sample.share(rf"{_YEAR}-\d\d-\d\d[ t].*|-?\d+\.\d+|true|false") >= 0.6:
        return "ignore"
    if sample.share("m|f|w|male|female") >= 0.9:
        return "sex"
    if sample.share(_SSN) >= 0.6:
        return "identifier"
    if sample.share(_PHONE) >= 0.6:
        return "phone"
    if sample.share(_YEAR) >= 0.9 and sample.share(r"19\d\d") >= 0.5:
        return "age"
    if sample.share(_POSTCODE) >= 0.8:
        return "postcode"
    if sample.is_firms:
        return "company"
    return "address" if sample.share(_STREET) >= 0.5 else None  # any other code may be a family's, or a class


def roles_by_values(samples: Mapping[str, Sample], known: Mapping[str, Role], order: Sequence[str]) -> dict[str, Role]:
    """Roles for some of the `samples`, but none that is `known` already. `order` has all of the table's columns."""
    shapes = {name: _by_shape(sample) for name, sample in samples.items() if sample.values}
    found: dict[str, Role] = {}
    for name in sorted(shapes, key=lambda name: samples[name].year if shapes[name] == "birth_date" else 0):
        role = shapes[name]
        if (
            role
            and role not in known.values()
            and (role in ("address", "email", "phone") or role not in found.values())
        ):
            found[name] = role
    for before, name in pairwise(order):
        if (
            found.get(name) == "address"
            and shapes.get(before, "") is None
            and samples[before].share(r"\d{1,4}\w?") > 0.8
        ):
            found[before] = "address"  # the house's number
    wordy = {
        name: samples[name]
        for name, role in shapes.items()
        if role is None and samples[name].share(r"(?=.{2})[^\W\d]([^\W\d]|[-'’., ])*") >= 0.7
    }
    found |= _names_and_city(wordy, {**known, **found}, order)
    if not {"address", "city"} & {*known.values(), *found.values()}:  # so it may be any number
        return {name: role for name, role in found.items() if role != "postcode"}
    return found


def _names_and_city(left: dict[str, Sample], known: Mapping[str, Role], order: Sequence[str]) -> dict[str, Role]:
    """By the words that they hold or, failing that and if the table is surely of people, by their variety."""
    roles = {role: name for name, role in known.items()}
    found = {}

    def take(role: Role, scores: Mapping[str, float], least: float) -> None:
        rivals = {"name": ("given_name", "surname", "company"), "given_name": ("name",), "surname": ("name",)}
        if scores and not roles.keys() & {role, *rivals.get(role, ())} and max(scores.values()) >= least:
            name = roles[role] = max(scores, key=lambda name: scores[name])
            found[name] = role
            del left[name]

    take("city", {n: s.among("cities") for n, s in left.items() if s.among("cities") > s.among("given_names")}, 0.25)
    take("name", {n: s.full_names for n, s in left.items() if s.phrases >= 0.4}, 0.15)
    take(
        "given_name",
        {n: s.among("given_names") for n, s in left.items() if s.among("given_names") > s.among("surnames")},
        0.2,
    )
    take("surname", {n: s.among("surnames") for n, s in left.items()}, 0.2)
    if not roles.keys() & {"birth_date", "email", "phone", "given_name", "name"} or "company" in roles:
        return found
    take("name", {n: s.distinct / s.filled for n, s in left.items() if s.phrases >= 0.5}, 0.1)
    varied = [name for name, s in left.items() if s.distinct >= min(s.filled / 4, 30) and s.phrases < 0.3]
    if not roles.keys() & {"given_name", "surname"} and len(varied) > 1:
        pair = sorted(varied, key=lambda name: -left[name].distinct)[:2]
        take("given_name", {min(pair, key=order.index): 1}, 0)
    for role, other, step in (("surname", "given_name", 1), ("given_name", "surname", -1)):
        if other in roles:  # they stand side by side
            place = order.index(roles[other]) + step / 4
            take(role, {n: -abs(order.index(n) - place) for n in varied if n in left}, -2)  # type: ignore[arg-type]
    if roles.keys() & {"name", "surname"}:
        take("city", {n: s.filled * min(s.distinct, 10) for n, s in left.items() if s.share(".{4,}") > 0.8}, 0)
    return found
