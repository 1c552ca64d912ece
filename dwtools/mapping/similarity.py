"""How alike two tables, or two columns, of different sources are: from 0 to 1."""

import re
from collections.abc import Callable, Iterable, Sequence
from difflib import SequenceMatcher
from typing import TypeVar

from dwtools.core.types import DATES, NUMBERS, UNKNOWN, Type, parse_type
from dwtools.profiling.result import ColumnProfile

_SYNONYMS = {
    **dict.fromkeys(("no", "nr", "num", "number", "key"), "id"),
    **dict.fromkeys(("zip", "postcode", "postal"), "postal"),
    **dict.fromkeys(("tel", "telephone"), "phone"),
    "addr": "address",
    "street": "address",
    "qty": "quantity",
    "amt": "amount",
    "desc": "description",
    "dob": "birth date",
    "born": "birth date",
    "birthdate": "birth date",
    "dt": "date",
    "gender": "sex",
    "surname": "last name",
    "lname": "last name",
    "forename": "first name",
    "fname": "first name",
    "town": "city",
}
_FILLERS = {"tbl", "of", "the"}
Left = TypeVar("Left")
Right = TypeVar("Right")


def snake(name: str) -> str:
    parted = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", name)
    return re.sub(r"[\W_]+", "_", parted).strip("_").lower()


def singular(word: str) -> str:
    return re.sub(r"(?<=\w{2})(?<![su])s$", "", re.sub(r"(?<=\w{2})ies$", "y", re.sub("(?<=ss)es$", "", word)))


def _words(name: str) -> list[str]:
    words = (singular(word) for word in snake(name).split("_") if word not in _FILLERS)
    return [part for word in words for part in _SYNONYMS.get(word, word).split()]


def of_names(one: str, other: str, context: Iterable[str] = ()) -> float:
    """The words of the `context`, such as a table's name, may be left out."""
    ignored = {word for name in context for word in _words(name)}
    ours, theirs = ([w for w in _words(name) if w not in ignored] or _words(name) for name in (one, other))
    if "".join(ours) == "".join(theirs) or set(ours) == set(theirs):
        return 1.0
    shared = len(set(ours) & set(theirs))
    by_words = (shared / len({*ours, *theirs}) + shared / (min(len(set(ours)), len(set(theirs))) or 1)) / 2
    by_letters = SequenceMatcher(None, "".join(ours), "".join(theirs)).ratio()
    return 0.9 * max(by_words, by_letters if by_letters > 0.85 else 0) + 0.01 * (ours[:1] == theirs[:1])


def is_called(name: str, *words: str) -> bool:
    return bool(set(words) & set(_words(name)))


def type_of(column: ColumnProfile) -> Type:
    return UNKNOWN if not column.distinct else parse_type(column.type)


def of_columns(one: ColumnProfile, other: ColumnProfile, context: Iterable[str]) -> float:
    """By name, or by the commonest values if those are text and many. Types that differ in kind count against it."""
    ours, theirs = ({value for value, _ in column.top if isinstance(value, str)} for column in (one, other))
    by_values = len(ours & theirs) / len(ours | theirs) if min(len(ours), len(theirs)) >= 3 else 0
    score = max(by_name := of_names(one.name, other.name, context), 0.85 * by_values)
    kinds = {type_of(column).kind for column in (one, other)} - {UNKNOWN.kind}
    return score if by_name == 1 or len(kinds) < 2 or kinds <= NUMBERS or kinds <= DATES else 0.8 * score


def pair_off(
    lefts: Sequence[Left], rights: Sequence[Right], score: Callable[[Left, Right], float], least: float
) -> dict[int, tuple[Right, float]]:
    """For the places of some `lefts`, one of the `rights` each. The likest are paired first."""
    scores = [(score(left, right), i, j) for i, left in enumerate(lefts) for j, right in enumerate(rights)]
    found = dict[int, tuple[Right, float]]()
    taken = set[int]()
    for value, i, j in sorted(scores, key=lambda each: -each[0]):
        if value >= least and i not in found and j not in taken:
            found[i] = rights[j], value
            taken.add(j)
    return found
