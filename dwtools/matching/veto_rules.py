"""Veto rules: reasons not to merge, however good the odds. The first that holds is the one that a steward sees.

The model takes fields to agree only by chance, and those of a family do not.
"""

from collections.abc import Sequence
from functools import cache

from dwtools.matching.clustering import Levels, Veto
from dwtools.matching.levels import ALIKE, APART, NEAR, RIVAL, SAME, SHARED, SILENT, UNLIKE, Grade

STRANGERS = "The given names and the birth dates differ."  # so plainly that no steward need look
_ONLY_NUMBER = "Little but the identifier agrees."
_ONLY_NAME = "The names agree, but nothing that namesakes would not share."
_OTHER_IDENTIFIER = "The identifiers differ."
_TELLING_ROWS = 200  # fewer cannot show that a name is rare


class _Grades(dict[str, Grade]):
    """How well each field agrees. One that the table lacks says nothing."""

    def __missing__(self, field: str) -> Grade:
        return SILENT

    def agrees(self, *fields: str) -> bool:
        return any(self[field] in (NEAR, SAME) for field in fields)

    def differs(self, *fields: str) -> bool:
        return any(self[field] not in (SILENT, SHARED, NEAR, SAME) for field in fields)

    @property
    def by_home(self) -> bool:
        return self.agrees("address", "phone") or self["email"] == SHARED


def build_veto(fields: Sequence[str], rows: int) -> Veto:
    """Return the veto rules for a table of so many `rows`, whose model compares these `fields`."""
    is_of_firms = "company" in fields and "given" not in fields
    birth_bits = sum(1 << i for i, field in enumerate(fields) if field in ("birth", "age"))

    @cache
    def veto(levels: Levels, ours: int, theirs: int) -> str | None:
        in_both = ours & theirs
        grades = _Grades()
        for i, (field, level) in enumerate(zip(fields, levels, strict=True)):
            # A field that both sides have, and in which no pair was seen to agree, differs.
            grades[field] = Grade(max(level, UNLIKE) if in_both & (1 << i) else level)
        if is_of_firms:
            return _veto_firms(grades)
        return _veto_people(grades, rows, lacks_birth=not in_both & birth_bits)

    return veto


def _veto_people(g: _Grades, rows: int, lacks_birth: bool) -> str | None:
    other_name = g["given"] in (UNLIKE, RIVAL)
    other_birth = g["birth"] in (UNLIKE, APART)
    if other_name and other_birth:
        return _ONLY_NUMBER if g["identifier"] == SAME else STRANGERS
    if g["suffix"] == RIVAL or (g["suffix"] == APART and not g.agrees("birth", "identifier")):
        return "The suffixes differ, as a parent's and a child's do."
    is_other = other_name or other_birth or UNLIKE in (g["sex"], g["middle"], g["age"])
    is_miskeyed = g["identifier"] == NEAR and not is_other
    if g["identifier"] == SAME or is_miskeyed:  # which lifts any one veto
        is_alone = g.differs("given", "surname", "birth") and not g.agrees("given", "surname", "birth", "address")
        return _ONLY_NUMBER if is_alone else None
    return _veto_relatives(g, lacks_birth) or _veto_namesakes(g, rows >= _TELLING_ROWS)


def _veto_relatives(g: _Grades, lacks_birth: bool) -> str | None:
    by_email = g.agrees("email")
    by_name_and_email = g["given"] == SAME and by_email
    if _may_be_twins(g):
        return "The given names differ, as twins' or spouses' do."
    if g["middle"] == UNLIKE and not by_name_and_email:
        return "The middle names differ."
    if g["birth"] in (UNLIKE, APART):
        return "The birth dates differ, as a parent's and a child's, or namesakes', do."
    if g["age"] == UNLIKE:
        return "The ages differ, as a parent's and a child's do."
    if lacks_birth and g.by_home and not by_email:
        return "A birth date is missing, so they may be parent and child."
    if g["sex"] == UNLIKE and not (by_name_and_email and g["birth"] == SAME):
        return "The sexes differ."
    if g["identifier"] != SILENT and not _outweighs_identifier(g):
        return _OTHER_IDENTIFIER
    if _surnames_differ(g):
        return "The surnames differ."
    return None


def _may_be_twins(g: _Grades) -> bool:
    """Return whether the given names may be two people's. The less alike they are, the more must speak for a typo."""
    if g["given"] == NEAR:
        return g.differs("email")
    if g["given"] == ALIKE:
        return g.differs("email") or (g.by_home and not g.agrees("email"))
    if g["given"] == APART:
        return g.by_home or not (g.agrees("email") and g.agrees("birth"))
    return g["given"] in (RIVAL, UNLIKE)


def _outweighs_identifier(g: _Grades) -> bool:
    """Return whether so much agrees that two different identifiers may be one person's."""
    by_contact = g.agrees("email") or g.by_home or g["address"] == ALIKE
    return g["given"] == SAME and g.agrees("birth") and by_contact


def _surnames_differ(g: _Grades) -> bool:
    if g["surname"] == UNLIKE:
        return not (g.agrees("email") and g["birth"] >= ALIKE)
    # A relative's given name may be hidden in a name that is written as one word.
    return g["given"] == SILENT and g["surname"] in (ALIKE, NEAR) and g.by_home and not g.agrees("email")


def _veto_namesakes(g: _Grades, is_large: bool) -> str | None:
    """Veto people who agree in too little. `is_large` says whether the table can show how rare a value is."""
    is_personal = g.agrees("given", "birth") or ALIKE in (g["given"], g["birth"])
    if not is_personal and not (g.agrees("email") and is_large):
        return "A household may share all that agrees."
    is_corroborated = g.agrees("email") or g.by_home or (is_large and _agrees_in_place(g))
    if not is_corroborated and not g.agrees("birth"):
        return _ONLY_NAME
    if not is_corroborated and g["given"] == SILENT and g["surname"] == SILENT:
        return "Only a birth date and a place agree."
    if not g.differs("email"):
        return None
    if g["given"] == SILENT:
        return "The email addresses differ, and a given name is missing."
    if (g["birth"] == NEAR or g["city"] == UNLIKE) and not g.by_home:
        return "The email addresses differ, and the birth dates or the cities do too."
    return None


def _agrees_in_place(g: _Grades) -> bool:
    """Return whether the cities agree or the birth dates are close, while no name or contact differs."""
    is_placed = g.agrees("city") or g["birth"] == ALIKE
    return is_placed and not g.differs("given", "surname", "city", "email", "phone", "address")


def _veto_firms(g: _Grades) -> str | None:
    if g["identifier"] == SAME:
        return _ONLY_NUMBER if g["company"] == UNLIKE and not g.agrees("address", "phone") else None
    if g["identifier"] != SILENT:
        return _OTHER_IDENTIFIER
    if not g.agrees("company"):
        return "The names differ, as those of firms in one building do."
    if g.differs("address") or (g["city"] == UNLIKE and not g.agrees("phone")):
        return "The addresses differ, as those of branches do."
    if not g.agrees("address", "phone", "email"):
        return _ONLY_NAME
    return None
