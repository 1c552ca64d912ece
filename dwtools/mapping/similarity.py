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


def name_similarity(one: str, other: str, context: Iterable[str] = ()) -> float:
    """Return how alike two names are. The words of the `context`, such as a table's name, are left out of them."""
    ignored = {word for name in context for word in _words(name)}
    ours = _words_without(one, ignored)
    theirs = _words_without(other, ignored)
    if "".join(ours) == "".join(theirs) or set(ours) == set(theirs):
        return 1.0
    shared = len(set(ours) & set(theirs))
    fewer = min(len(set(ours)), len(set(theirs))) or 1
    by_words = (shared / len({*ours, *theirs}) + shared / fewer) / 2
    by_letters = SequenceMatcher(None, "".join(ours), "".join(theirs)).ratio()
    tiebreak = 0.01 if ours[:1] == theirs[:1] else 0
    return 0.9 * max(by_words, by_letters if by_letters > 0.85 else 0) + tiebreak


def _words_without(name: str, ignored: set[str]) -> list[str]:
    """Return a name's words that are not `ignored`, or all of them if none would be left."""
    words = _words(name)
    return [word for word in words if word not in ignored] or words


def is_called(name: str, *words: str) -> bool:
    return bool(set(words) & set(_words(name)))


def type_of(column: ColumnProfile) -> Type:
    return UNKNOWN if not column.distinct else parse_type(column.type)


def column_similarity(one: ColumnProfile, other: ColumnProfile, context: Iterable[str]) -> float:
    """Return how alike two columns are: by name, or by their commonest values if those are text and many.

    Types that differ in kind count against it.
    """
    ours, theirs = ({value for value, _ in column.top if isinstance(value, str)} for column in (one, other))
    by_values = len(ours & theirs) / len(ours | theirs) if min(len(ours), len(theirs)) >= 3 else 0
    by_name = name_similarity(one.name, other.name, context)
    score = max(by_name, 0.85 * by_values)
    kinds = {type_of(column).kind for column in (one, other)} - {UNKNOWN.kind}
    return score if by_name == 1 or len(kinds) < 2 or kinds <= NUMBERS or kinds <= DATES else 0.8 * score


def pair_off(
    lefts: Sequence[Left], rights: Sequence[Right], score: Callable[[Left, Right], float], least: float
) -> dict[int, tuple[Right, float]]:
    """Return, by the place of each of the `lefts` that has one, its partner and their score. Best scores win."""
    scores = [(score(left, right), i, j) for i, left in enumerate(lefts) for j, right in enumerate(rights)]
    found = dict[int, tuple[Right, float]]()
    taken = set[int]()
    for value, i, j in sorted(scores, key=lambda each: -each[0]):
        if value >= least and i not in found and j not in taken:
            found[i] = rights[j], value
            taken.add(j)
    return found
