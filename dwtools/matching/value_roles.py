"""What a column's values say of its role, where its name says nothing."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
_HOUSE_NUMBER = r"\d{1,4}\w?"
_WORDS_ONLY = r"(?=.{2})[^\W\d]([^\W\d]|[-'’., ])*"
_RIVALS: dict[Role, tuple[Role, ...]] = {  # a table has a whole name, or its parts, or a firm's
    "name": ("given_name", "surname", "company"),
    "given_name": ("name",),
    "surname": ("name",),
}
_YOUNGEST = 2008  # a column whose dates are nearly all later is one of events


@dataclass(frozen=True)
class Sample:
    """Some of a column's values."""

    values: Sequence[str]  # in lower case, without placeholders
    filled: int  # in the whole column
    distinct: int

    def share(self, pattern: str) -> float:
        """Return the share of the values that fit a pattern."""
        fits = re.compile(pattern).fullmatch
        return sum(bool(fits(value)) for value in self.values) / max(len(self.values), 1)

    @cached_property
    def words(self) -> list[list[str]]:
        return [words for value in self.values if (words := words_of(value))]

    def among(self, vocabulary: str) -> float:
        """Return the share of the values that are in one of the word lists."""
        return sum("".join(words) in listed(vocabulary) for words in self.words) / max(len(self.words), 1)

    @cached_property
    def phrases(self) -> float:
        """The share of the values that have several words."""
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
        """Whether the lists of names hardly know the values, although they are written in the same letters."""
        known = max(self.full_names, self.among("given_names"), self.among("surnames"))
        return known < 0.15 and self.share("[a-z].*") > 0.5

    @property
    def year(self) -> int:
        """One of the earliest years in the values."""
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
    """Return roles for some of the `samples`, but none that is `known` already. `order` has all the table's columns."""
    shapes = {name: _by_shape(sample) for name, sample in samples.items() if sample.values}
    shapeless = {name: samples[name] for name, role in shapes.items() if role is None}
    found = _claim_shapes(shapes, samples, known)
    for before, name in pairwise(order):
        if found.get(name) == "address" and before in shapeless and shapeless[before].share(_HOUSE_NUMBER) > 0.8:
            found[before] = "address"
    wordy = {name: sample for name, sample in shapeless.items() if sample.share(_WORDS_ONLY) >= 0.7}
    found |= _names_and_city(wordy, {**known, **found}, order)
    if not {"address", "city"} & {*known.values(), *found.values()}:  # a lone "postcode" may be any number
        return {name: role for name, role in found.items() if role != "postcode"}
    return found


def _claim_shapes(
    shapes: Mapping[str, Role | None], samples: Mapping[str, Sample], known: Mapping[str, Role]
) -> dict[str, Role]:
    """Give each role to the first column of its shape, or a contact's to all. Of dates, the earliest are of birth."""
    found: dict[str, Role] = {}
    for name in sorted(shapes, key=lambda name: samples[name].year if shapes[name] == "birth_date" else 0):
        role = shapes[name]
        if role is None or role in known.values():
            continue
        if role in ("address", "email", "phone") or role not in found.values():
            found[name] = role
    return found


@dataclass
class _Assignment:
    """Roles that are handed out one at a time, each to the column that scores best for it."""

    left: dict[str, Sample]  # the columns that have no role yet
    holders: dict[Role, str]  # the column that has each role
    found: dict[str, Role] = field(default_factory=dict)

    def has(self, *roles: Role) -> bool:
        return any(role in self.holders for role in roles)

    def award(self, role: Role, scores: Mapping[str, float], least: float) -> None:
        """Give a role to the best column, if that scores at `least` so much, and no column has it or a rival role."""
        if not scores or self.has(role, *_RIVALS.get(role, ())) or max(scores.values()) < least:
            return
        name = max(scores, key=lambda name: scores[name])
        self.holders[role] = name
        self.found[name] = role
        del self.left[name]


def _names_and_city(wordy: dict[str, Sample], known: Mapping[str, Role], order: Sequence[str]) -> dict[str, Role]:
    """Find names and the city: by the word lists or, failing that and if the table is surely of people, by variety."""
    assignment = _Assignment(wordy, {role: name for name, role in known.items()})
    _by_word_lists(assignment)
    if assignment.has("birth_date", "email", "phone", "given_name", "name") and not assignment.has("company"):
        _names_by_variety(assignment, order)
        if assignment.has("name", "surname"):
            scores = {n: s.filled * min(s.distinct, 10) for n, s in assignment.left.items() if s.share(".{4,}") > 0.8}
            assignment.award("city", scores, 0)
    return assignment.found


def _by_word_lists(assignment: _Assignment) -> None:
    left = assignment.left

    def mostly(words: str, rather_than: str) -> dict[str, float]:
        return {name: each.among(words) for name, each in left.items() if each.among(words) > each.among(rather_than)}

    assignment.award("city", mostly("cities", rather_than="given_names"), 0.25)
    assignment.award("name", {name: each.full_names for name, each in left.items() if each.phrases >= 0.4}, 0.15)
    assignment.award("given_name", mostly("given_names", rather_than="surnames"), 0.2)
    assignment.award("surname", {name: each.among("surnames") for name, each in left.items()}, 0.2)


def _names_by_variety(assignment: _Assignment, order: Sequence[str]) -> None:
    """Take columns with many different values for names. A given name and a surname stand side by side."""
    left = assignment.left
    assignment.award("name", {name: s.distinct / s.filled for name, s in left.items() if s.phrases >= 0.5}, 0.1)
    varied = [name for name, s in left.items() if s.distinct >= min(s.filled / 4, 30) and s.phrases < 0.3]
    if not assignment.has("given_name", "surname") and len(varied) > 1:
        most_varied = sorted(varied, key=lambda name: -left[name].distinct)[:2]
        assignment.award("given_name", {min(most_varied, key=order.index): 1}, 0)

    def nearness(role: Role, offset: float) -> dict[str, float]:
        """Score the columns by how near they are to a role's. The `offset` prefers one side."""
        place = order.index(assignment.holders[role]) + offset
        return {name: -abs(order.index(name) - place) for name in varied if name in left}

    if assignment.has("given_name"):
        assignment.award("surname", nearness("given_name", 0.25), -2)
    if assignment.has("surname"):
        assignment.award("given_name", nearness("surname", -0.25), -2)
