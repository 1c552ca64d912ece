"""Reading text as numbers. Every spelling is first rewritten as plain digits, which are then measured and cast."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.types import MAX_DIGITS, Kind, Type
from dwtools.dialects import Expression, cast, shifted, try_cast
from dwtools.tables.conversion.text import FRACTIONS, MIXED, SPACES, Text, contains, matches

LOOKS_LIKE = re.compile(r"[-+−(]?[\d.,][\d.,'’ \u00a0\u202f]*([eE][-+]?\d+)?[-)]?", re.ASCII)

_INTEGER = r"0|-?[1-9]\d*"
_PLAIN_FRACTION = r"-?(0|[1-9]\d*)\.(\d\d?|\d{4,})|-?(0|[1-9]\d{3,})\.\d{3}"
_AMBIGUOUS = r"[-−(]?[1-9]\d{0,2}[.,]\d{3}[-)]?"
_SHORTENED = r"\d([.,]\d{1,5})?E\+[1-9]\d"  # as a spreadsheet saves a number of twelve digits or more
_EXPONENTS = ("exponent", "exponent .", "exponent ,", "shortened")
_CURRENCY = "[$€£¥]"
_ID_NAME = re.compile(r"(\b|_)id$|(?-i:[a-z]I[dD]$)", re.I)
_CODE_NAME = re.compile(
    r"(\b|_)(codes?|icd\w*|dx\d*|diag\w*|version|id)(\b|_)|(?-i:[a-z](Code|Id|Version)\b)"
    r"|(\b|_|(?-i:(?<=[a-z])(?=[A-Z])))(dx|diag|diagnosis|icd|proc|procedure|prcdr)_?\d*$",
    re.I,
)
_MONEY_NAME = re.compile("amount|amt|price|cost|total|fee|charge|paid|pay|balance|revenue|salary|tax|money", re.I)
# Why some of a file's values are not read as numbers.
CAUSES = {_SHORTENED: "A spreadsheet seems to have cut its digits. Format those cells as text, and export them again."}


def _styled(mark: str, text: Text) -> str:
    """Return the pattern of a number without an exponent."""
    whole = r"\d+" if text.declared else r"(0|[1-9]\d*)"  # a leading zero or plus is part of a code
    fraction = rf"[{mark}]\d+"
    if not text.spelling.typed_by_people:
        return rf"-?({whole}({fraction})?|{fraction})"
    group = f"[{',' if mark == '.' else '.'}'’\u00a0\u202f]"
    grouped = rf"[1-9]\d{{0,2}}({group}\d{{3}})+"
    # Without a fraction, 123 456 789, (123) and 123- are more often identifiers than amounts.
    fractional = rf"({whole}|{grouped}|[1-9]\d{{0,2}}( \d{{3}})+)?{fraction}"
    sign = "[-+−]?" if text.declared else "[-−]?"
    return rf"{sign}({whole}|{grouped}|{fractional})|\({fractional}\)|{fractional}-"


def _exponent(mark: str, text: Text) -> str:
    """Return the pattern of a number with an exponent."""
    power = r"[eE][-+]?\d{1,3}"
    bare = r"[eE][-+]\d{1,3}" if not text.declared else power  # 12E3 is a code
    return rf"-?(\d[{mark}]\d+{power}|(0|[1-9]\d*)([{mark}]\d+)?{bare})"


class _Size(NamedTuple):
    whole: int  # digits before the mark
    scale: int  # digits written after it
    needed: int  # those of them before the trailing zeros
    is_long: bool  # beyond 64 bits
    values: int  # how many are of this size


def _form(text: Text) -> Expression:
    """Return the name of the form that each value is written in. A last . or , is its decimal mark.

    An `ambiguous` value is like 1.234, a `styled` one may have a sign or thousands separators, and a `dotted` one
    is like 12.345.678.
    """
    value = text.trimmed
    branches: list[tuple[Expression, Expression | str]] = []
    if text.spelling.typed_by_people:
        branches.append((matches(value, _SHORTENED), "shortened"))
    branches += [
        (matches(value, _AMBIGUOUS), sa.case((contains(value, ","), "ambiguous ,"), else_="ambiguous .")),
        (matches(value, _styled(".", text)), sa.case((contains(value, "[.,]"), "styled ."), else_="styled")),
        (matches(value, _styled(",", text)), sa.case((contains(value, ","), "styled ,"), else_="dotted ,")),
        (matches(value, _exponent(".", text)), sa.case((contains(value, r"\."), "exponent ."), else_="exponent")),
        (matches(value, _exponent(",", text)), "exponent ,"),
    ]
    return sa.case(*branches, else_="other")


def _count_forms(text: Text) -> dict[str, int]:
    plain = [(matches(text.value, _INTEGER), "integer"), (matches(text.value, _PLAIN_FRACTION), "plain .")]
    return text.forms(plain, lambda: _form(text))


def _cleaned(text: Text, forms: dict[str, int]) -> Expression | None:
    """Return the values without what a program has added to them all, or None if nothing was added."""
    value = text.value
    if text.native == FRACTIONS and text.declared and (text.goal == types.INTEGER or text.goal.precision):
        return _without_float_noise(text)
    is_id = _ID_NAME.search(text.name) and not (text.inferred and text.is_key)
    if is_id and set(forms) == {"plain ."} and not text.any(~matches(value, r"\d{1,15}\.0")):
        return func.split_part(value, ".", 1)  # as pandas writes integers beside a NULL
    if "other" in forms and not text.inferred:
        return _without_currency(text)
    return None


def _without_float_noise(text: Text) -> Expression:
    """Return the values in a spreadsheet's 15 digits. The rest of a result such as 12.100000000000001 is noise."""
    value = text.value
    mark = text.spelling.given.decimal or "."
    number = try_cast(func.replace(value, mark, "."), types.FLOAT)
    shown = func.replace(func.printf("%.15g", number), ".", mark)
    is_long = matches(value, rf"-?\d{{1,13}}[{mark}]\d{{{text.goal.scale + 1},}}") & (func.length(value) > 16)
    return sa.case((is_long, shown), else_=value)


def _without_currency(text: Text) -> Expression | None:
    """Return the values without their currency sign, or None unless the column has exactly one."""
    value = text.value
    signs = text.tally(func.regexp_extract(value, _CURRENCY)).keys() - {("",)}
    if len(signs) != 1:
        return None
    bare = func.regexp_replace(value, rf"[{SPACES}]*{_CURRENCY}[{SPACES}]*", "")
    is_within = contains(value, rf"\d.*{_CURRENCY}.*\d")  # 12€50 is not 1250
    return sa.case((is_within, value), else_=bare)


@dataclass(frozen=True)
class Numbers:
    """One column's text as numbers."""

    text: Text
    forms: dict[str, int]  # how many values are written in each form

    @classmethod
    def survey(cls, text: Text) -> "Numbers":
        """Count the forms in which a column's values are written."""
        forms = _count_forms(text)
        if text.spelling.typed_by_people and (cleaned := _cleaned(text, forms)) is not None:
            text = replace(text, value=cleaned)
            forms = _count_forms(text)
        return cls(text, forms)

    def _count(self, *forms: str) -> int:
        return sum(self.forms.get(form, 0) for form in forms)

    @property
    def _is_code(self) -> bool:
        text = self.text
        return text.spelling.typed_by_people and (text.is_key or bool(_CODE_NAME.search(text.name)))

    @property
    def _has_lost_digits(self) -> bool:
        """Whether 1.23457E+11 stands among numbers with no exponent, where it is what is left of a longer one."""
        is_scientific = self.text.goal.kind is Kind.FLOAT or self._count("exponent", "exponent .", "exponent ,")
        return "shortened" in self.forms and not is_scientific and not self.text.declared

    @property
    def _may_be_numbers(self) -> bool:
        if not self.text.inferred:
            return True
        if self._has_lost_digits or "other" in self.forms:
            return False
        if self._is_code:
            return set(self.forms) == {"integer"}
        return set(self.forms) != {"dotted ,"} or bool(self.text.spelling.given.decimal)

    @property
    def shown_mark(self) -> str | None:
        """The decimal mark of most of the unambiguous values. 12.345.678 may be an identifier, and shows none."""
        points = self._count("plain .", "styled .", "exponent .")
        commas = self._count("styled ,", "exponent ,")
        if self.text.native in (FRACTIONS, MIXED):  # only its text cells can show a mark
            points -= self._count("plain .")
        if not self._may_be_numbers or points == commas or (self.text.inferred and points and commas):
            return None
        return "." if points > commas else ","

    def _decimal_mark(self, file_mark: str | None, remembered: str | None) -> str:
        """Return the column's decimal mark, given those that the file's other columns and earlier files showed."""
        spelling = self.text.spelling
        if spelling.given.decimal:
            return spelling.given.decimal
        if not spelling.typed_by_people or self.text.native == FRACTIONS:
            return "."
        if self.text.native == MIXED:  # its number cells are spelled with a point, which says nothing of its text cells
            shown = None
            remembered = None
        else:
            shown = self.shown_mark or file_mark
        known = shown or remembered
        if not self._count("ambiguous .", "ambiguous ,"):
            return known or "."
        if shown and remembered and shown != remembered:
            raise self._ambiguity("this file's other numbers and earlier files disagree")
        if known:
            return known
        # Where the comma is the decimal mark, programs separate fields with semicolons.
        may_be_either = spelling.delimiter == ";" or spelling.is_workbook
        if not may_be_either and (spelling.delimiter == "," or not self._count("ambiguous ,")):
            return "."
        raise self._ambiguity("nothing in the file tells which")

    def _ambiguity(self, why: str) -> DataError:
        return DataError(
            f"{self.text.where_first(matches(self.text.trimmed, _AMBIGUOUS))}: a number like 1.234 or 1,234 is "
            f"either just over one or over a thousand, and {why}. "
            "Set decimal='.' or decimal=',' to name the decimal mark.",
            option="decimal",
        )

    def read(self, file_mark: str | None, remembered: str | None) -> tuple[Type, Expression] | None:
        """Return the type and the values, NULL where they do not fit. Return None if the column is not of numbers."""
        if not self._may_be_numbers:
            return None
        text = self.text
        mark = self._decimal_mark(file_mark, remembered)
        plain = self._plain(mark)
        if text.goal.kind is Kind.FLOAT:
            type = types.FLOAT if text.widens else text.goal
            words = sa.case((matches(text.trimmed, "(?i)nan|[-+]?inf(inity)?"), try_cast(text.trimmed, type)))
            return type, func.coalesce(_float(plain, type), words)
        if self._is_code and not text.declared and not text.goal.scale:
            plain = sa.case((matches(text.value, _INTEGER), text.value))  # 250.0 is not the code 250
        return self._read_exactly(plain, mark)

    def _read_exactly(self, plain: Expression, mark: str) -> tuple[Type, Expression] | None:
        """Measure the values' digits, and read them as a type that keeps those."""
        whole = func.split_part(plain, ".", 1)
        fraction = func.split_part(plain, ".", 2)
        needed = func.length(func.rtrim(fraction, "0"))
        digits = func.length(func.ltrim(whole, "-0"))
        is_long = sa.case((digits >= 19, try_cast(whole, types.INTEGER).is_(None)), else_=False)
        tally = self.text.tally(digits, func.length(fraction), needed, is_long)
        sizes = [_Size._make((*size, count)) for size, count in tally.items() if size[0] is not None]

        type = self._infer(plain, mark, sizes) if self.text.inferred else self._widen(sizes)
        if type is None:
            return None
        if type.kind is Kind.FLOAT:
            return type, _float(plain, type)
        value = try_cast(whole if type == types.INTEGER else plain, type)
        if any(size.needed > type.scale for size in sizes):  # the cast would round those
            value = sa.case((needed <= type.scale, value))
        return type, value

    def _plain(self, mark: str) -> Expression:
        """Return the values as -123.45, and NULL where they are not numbers."""
        text = self.text
        plain_forms = {"integer", "plain ."} if mark == "." else {"integer"}
        if set(self.forms) <= plain_forms:
            return text.value
        pattern = r"-?(0|[1-9]\d*)(\.\d+)?" if mark == "." else _INTEGER
        value = text.trimmed
        sign = sa.case((contains(value, r"^[-−(]|-$"), "-"), else_="")
        mantissa = func.replace(func.regexp_replace(value, rf"[eE].*|[^\d{mark}]", "", "g"), mark, ".")
        branches = [
            (matches(text.value, pattern), text.value),
            (matches(value, _styled(mark, text)), func.concat(sign, "0", mantissa)),
        ]
        if self._count(*_EXPONENTS):
            power = try_cast(func.regexp_extract(value, r"[eE]([-+]?\d+)", 1), types.INTEGER)
            is_cut = matches(value, _SHORTENED) if self._has_lost_digits else sa.false()
            branches.append(
                (matches(value, _exponent(mark, text)) & ~is_cut, func.concat(sign, shifted(mantissa, power)))
            )
        return sa.case(*branches)

    def _infer(self, plain: Expression, mark: str, sizes: Sequence[_Size]) -> Type | None:
        """Return the type that keeps every value, or None if they are better kept as text."""
        if not sizes:
            return None
        whole = max(s.whole for s in sizes)
        scale = max(s.scale for s in sizes)
        has_exponent = self._count(*_EXPONENTS)
        if scale == 0 and not any(s.is_long for s in sizes):
            return types.INTEGER
        if (scale == 0 and not has_exponent) or self._are_codes(plain, mark, sizes):
            return None
        if whole + scale > MAX_DIGITS:
            scale = max(s.needed for s in sizes)
        if whole + scale > MAX_DIGITS or (has_exponent and whole + scale > 18):
            is_inexact = plain.is_not(None) & _float(plain, types.FLOAT).is_(None)
            if not self.text.any(is_inexact):
                return types.FLOAT
        return types.roomy_decimal(whole, scale) if whole + scale <= MAX_DIGITS else None

    def _are_codes(self, plain: Expression, mark: str, sizes: Sequence[_Size]) -> bool:
        """Return whether a column of decimals is really of codes, such as 250.0 beside 250.00, or lists like 1,2."""
        text = self.text
        if text.spelling.given.decimal or _MONEY_NAME.search(text.name) or not text.spelling.typed_by_people:
            return False
        scales = {s.scale for s in sizes if s.scale}
        if mark == "," and text.spelling.delimiter == "," and scales == {1}:
            return True
        if len(scales) < 2 or all(s.scale in (s.needed, 0, 1) for s in sizes):
            return False
        number = func.rtrim(plain, "0")
        count = func.count(sa.distinct(plain)) - func.count(sa.distinct(number))
        return bool(text.scalar(count, contains(plain, r"[1-9].*\.|\..*[1-9]")))

    def _widen(self, sizes: Sequence[_Size]) -> Type:
        """Return the goal, with the digits that the values need and that a decimal can have."""
        goal = self.text.goal
        if not self.text.widens and goal != types.DECIMAL:
            return goal
        if goal == types.INTEGER and not any(s.needed or s.is_long for s in sizes):
            return goal
        sizes = [s for s in sizes if max(s.whole, goal.whole_digits) + max(s.needed, goal.scale) <= MAX_DIGITS]
        whole = _best_whole_digits(sizes, goal.whole_digits)
        room = MAX_DIGITS - whole
        scale = max([goal.scale, *(s.needed for s in sizes if s.needed <= room)])
        if goal == types.DECIMAL:  # keep the scale that the values are written with
            return types.roomy_decimal(whole, max([scale, *(s.scale for s in sizes if s.scale <= room)]))
        if goal == types.INTEGER and scale == 0 and not any(s.is_long for s in sizes):
            return goal
        return Type(Kind.DECIMAL, whole + scale, scale)


def _best_whole_digits(sizes: Sequence[_Size], least: int) -> int:
    """Return the fewest digits before the mark with which a decimal holds the most values."""

    def values_held(whole: int) -> int:
        return sum(s.values for s in sizes if s.whole <= whole <= MAX_DIGITS - s.needed)

    choices = {least, *(max(s.whole, least) for s in sizes)}
    return max(sorted(choices), key=values_held)


def _float(plain: Expression, type: Type) -> Expression:
    """Return the nearest float where printing it gives the same digits back, and NULL elsewhere."""
    value = try_cast(plain, type)

    def digits(spelled: Expression) -> Expression:
        return func.trim(func.regexp_replace(spelled, r"e.*|\D", "", "g"), "0")

    wanted = digits(plain)
    places = func.least(func.greatest(func.length(wanted) - 1, 0), 60)
    shortest = cast(value, types.TEXT)
    at_length = func.printf(func.concat("%.", places, "e"), value)
    return sa.case((digits(shortest) == wanted, value), (digits(at_length) == wanted, value))
