"""Reasons not to merge, however good the odds. The model takes fields to agree by chance, and families' do not."""

from collections.abc import Mapping, Sequence
from functools import cache

from dwtools.conforming.matching.clustering import Judge, Levels
from dwtools.conforming.matching.model import ALIKE, APART, NEAR, RIVAL, SAME, SILENT, UNLIKE, Grade

STRANGERS = "The given names and the birth dates differ."  # so plainly that no steward need look
_TELLING_ROWS = 200  # fewer cannot show that a name is rare


class _Grades(dict[str, Grade]):
    def __missing__(self, field: str) -> Grade:
        return SILENT

    def agrees(self, *fields: str) -> bool:
        return any(self[field] in (NEAR, SAME) for field in fields)

    def differs(self, *fields: str) -> bool:
        return any(self[field] not in (SILENT, NEAR, SAME) for field in fields)


def judge_of(fields: Sequence[str], rows: int) -> Judge:
    @cache
    def judge(levels: Levels, shared: int) -> str | None:
        """A field that both sides have, and in which no pair was seen to agree, differs."""
        grades = _Grades(
            (field, Grade(max(level, UNLIKE) if shared >> i & 1 else level))
            for i, (field, level) in enumerate(zip(fields, levels, strict=True))
        )
        return _of_firms(grades) if "company" in fields and "given" not in fields else _of_people(grades, rows)

    return judge


def _first(reasons: Mapping[str, bool]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _of_people(g: _Grades, rows: int) -> str | None:
    other_name, other_birth = g["given"] in (UNLIKE, RIVAL), g["birth"] in (UNLIKE, APART)
    if other_name and other_birth and g["identifier"] != SAME:
        return STRANGERS
    if g.agrees("identifier"):  # which settles any one doubt, but may itself be miskeyed or shared
        return _first(
            {
                "Little but the identifier agrees.": (other_name and other_birth)
                or (g.differs("given", "surname", "birth") and not g.agrees("given", "surname", "birth", "address")),
                "The given names differ, and the identifiers are only alike, as twins' may be.": g["identifier"] == NEAR
                and (g["given"] == RIVAL or g["sex"] == UNLIKE),
                "The suffixes differ, as a parent's and a child's do.": g["suffix"] == UNLIKE,
            }
        )
    by_email, is_one_name = g.agrees("email"), g["given"] == SAME
    is_bare = not g.agrees("birth", "email", "phone", "address")
    return _first(
        {
            "The given names differ, as twins' or spouses' do.": other_name
            or (g["given"] == APART and not (by_email and g.agrees("birth") and not g.agrees("address", "phone")))
            or (g["given"] == ALIKE and not by_email and g.agrees("address", "phone"))
            or (g["given"] in (ALIKE, NEAR) and g["email"] == UNLIKE)
            or (g["middle"] == UNLIKE and not (is_one_name and by_email)),
            "The suffixes differ, as a parent's and a child's do.": g["suffix"] == UNLIKE,
            "The birth dates differ, as a parent's and a child's, or namesakes', do.": g["birth"] == UNLIKE
            or (other_birth and not (by_email and g.agrees("given"))),
            "The sexes differ.": g["sex"] == UNLIKE and not (is_one_name and g["birth"] == SAME and by_email),
            "The identifiers differ.": g.differs("identifier")
            and not (is_one_name and g.agrees("birth") and (g.agrees("email", "phone") or g["address"] >= ALIKE)),
            "The surnames differ.": g["surname"] == UNLIKE and not by_email,
            "A household may share all that agrees.": not g.agrees("given", "birth")
            and ALIKE not in (g["given"], g["birth"])
            and not (by_email and rows >= _TELLING_ROWS),
            "The names agree, but nothing that namesakes would not share.": is_bare
            and (
                rows < _TELLING_ROWS
                or g.differs("email", "phone", "address")
                or not (g.agrees("city") or g["birth"] == ALIKE)
            ),
            "The email addresses differ, and the birth dates or the cities do too.": g["email"] == UNLIKE
            and (g["birth"] == NEAR or g["city"] == UNLIKE)
            and not g.agrees("address", "phone"),
        }
    )


def _of_firms(g: _Grades) -> str | None:
    if g["identifier"] == SAME:
        return _first(
            {"Little but the identifier agrees.": g["company"] == UNLIKE and not g.agrees("address", "phone")}
        )
    return _first(
        {
            "The identifiers differ.": g["identifier"] != SILENT,
            "The names differ, as those of firms in one building do.": not g.agrees("company"),
            "The addresses differ, as those of branches do.": g.differs("address")
            or (g["city"] == UNLIKE and not g.agrees("phone")),
            "The names agree, but nothing that namesakes would not share.": not g.agrees("address", "phone", "email"),
        }
    )
