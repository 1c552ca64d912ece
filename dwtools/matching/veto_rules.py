"""Reasons not to merge, however good the odds. The model takes fields to agree by chance, and families' do not."""

from collections.abc import Mapping, Sequence
from functools import cache

from dwtools.matching.clustering import Judge, Levels
from dwtools.matching.levels import ALIKE, APART, NEAR, RIVAL, SAME, SHARED, SILENT, UNLIKE, Grade

STRANGERS = "The given names and the birth dates differ."  # so plainly that no steward need look
_ONLY_NUMBER = "Little but the identifier agrees."
_ONLY_NAME = "The names agree, but nothing that namesakes would not share."
_TELLING_ROWS = 200  # fewer cannot show that a name is rare


class _Grades(dict[str, Grade]):
    def __missing__(self, field: str) -> Grade:
        return SILENT

    def agrees(self, *fields: str) -> bool:
        return any(self[field] in (NEAR, SAME) for field in fields)

    def differs(self, *fields: str) -> bool:
        return any(self[field] not in (SILENT, SHARED, NEAR, SAME) for field in fields)

    @property
    def by_home(self) -> bool:
        return self.agrees("address", "phone") or self["email"] == SHARED


def judge_of(fields: Sequence[str], rows: int) -> Judge:
    @cache
    def judge(levels: Levels, ours: int, theirs: int) -> str | None:
        """A field that both sides have, and in which no pair was seen to agree, differs."""
        grades = _Grades(
            (field, Grade(max(level, UNLIKE) if (ours & theirs) >> i & 1 else level))
            for i, (field, level) in enumerate(zip(fields, levels, strict=True))
        )
        if "company" in fields and "given" not in fields:
            return _of_firms(grades)
        dating = sum(1 << i for i, field in enumerate(fields) if field in ("birth", "age"))
        return _of_people(grades, rows, lacks_birth=not ours & theirs & dating)

    return judge


def _first(reasons: Mapping[str, bool]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _of_people(g: _Grades, rows: int, lacks_birth: bool) -> str | None:
    other_name = g["given"] in (UNLIKE, RIVAL)
    other_birth = g["birth"] in (UNLIKE, APART)
    if other_name and other_birth:
        return _ONLY_NUMBER if g["identifier"] == SAME else STRANGERS
    if g["suffix"] == RIVAL or (g["suffix"] == APART and not g.agrees("birth", "identifier")):
        return "The suffixes differ, as a parent's and a child's do."
    is_other = other_name or other_birth or UNLIKE in (g["sex"], g["middle"], g["age"])
    is_miskeyed = g["identifier"] == NEAR and not is_other
    if g["identifier"] == SAME or is_miskeyed:  # which settles any one doubt
        is_alone = g.differs("given", "surname", "birth") and not g.agrees("given", "surname", "birth", "address")
        return _ONLY_NUMBER if is_alone else None
    return _of_kin(g, lacks_birth) or _of_namesakes(g, rows >= _TELLING_ROWS)


def _of_kin(g: _Grades, lacks_birth: bool) -> str | None:
    by_email = g.agrees("email")
    by_home = g.by_home
    is_one_name = g["given"] == SAME
    # The less alike two given names are, the more must speak for a typo.
    may_be_twins = {
        NEAR: g.differs("email"),
        ALIKE: g.differs("email") or (by_home and not by_email),
        APART: by_home or not (by_email and g.agrees("birth")),
        RIVAL: True,
        UNLIKE: True,
    }.get(g["given"], False)
    is_hidden = g["given"] == SILENT and g["surname"] in (ALIKE, NEAR) and by_home  # in a name written as one word
    return _first(
        {
            "The given names differ, as twins' or spouses' do.": may_be_twins,
            "The middle names differ.": g["middle"] == UNLIKE and not (is_one_name and by_email),
            "The birth dates differ, as a parent's and a child's, or namesakes', do.": g["birth"] in (UNLIKE, APART),
            "The ages differ, as a parent's and a child's do.": g["age"] == UNLIKE,
            "A birth date is missing, so they may be parent and child.": lacks_birth and by_home and not by_email,
            "The sexes differ.": g["sex"] == UNLIKE and not (is_one_name and g["birth"] == SAME and by_email),
            "The identifiers differ.": g["identifier"] != SILENT
            and not (is_one_name and g.agrees("birth") and (by_email or by_home or g["address"] == ALIKE)),
            "The surnames differ.": (is_hidden and not by_email)
            or (g["surname"] == UNLIKE and not (by_email and g["birth"] >= ALIKE)),
        }
    )


def _of_namesakes(g: _Grades, is_telling: bool) -> str | None:
    """`is_telling` says whether the table is large enough to show how rare a value is."""
    is_personal = g.agrees("given", "birth") or ALIKE in (g["given"], g["birth"])
    is_placed = g.agrees("city") or g["birth"] == ALIKE
    is_enough = is_telling and is_placed and not g.differs("given", "surname", "city", "email", "phone", "address")
    return _first(
        {
            "A household may share all that agrees.": not is_personal and not (g.agrees("email") and is_telling),
            _ONLY_NAME: not (g.agrees("birth", "email") or g.by_home or is_enough),
            "Only a birth date and a place agree.": max(g["given"], g["surname"]) == SILENT
            and not (g.agrees("email") or g.by_home or is_enough),
            "The email addresses differ, and a given name is missing.": g.differs("email") and g["given"] == SILENT,
            "The email addresses differ, and the birth dates or the cities do too.": g.differs("email")
            and (g["birth"] == NEAR or g["city"] == UNLIKE)
            and not g.by_home,
        }
    )


def _of_firms(g: _Grades) -> str | None:
    if g["identifier"] == SAME:
        return _first({_ONLY_NUMBER: g["company"] == UNLIKE and not g.agrees("address", "phone")})
    return _first(
        {
            "The identifiers differ.": g["identifier"] != SILENT,
            "The names differ, as those of firms in one building do.": not g.agrees("company"),
            "The addresses differ, as those of branches do.": g.differs("address")
            or (g["city"] == UNLIKE and not g.agrees("phone")),
            _ONLY_NAME: not g.agrees("address", "phone", "email"),
        }
    )
