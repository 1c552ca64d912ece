"""The comparisons of the Fellegi-Sunter model: the ways in which each field can agree, and what each is worth.

`m` is how often copies agree in that way. It is fixed, since training cannot find it in a table with few copies or
none. `u` is how often different entities do: for a level that is `by` a field, as a multiple of the frequency of the
value in the table.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum


class Grade(IntEnum):
    """Of two clusters, the highest among their pairs counts."""

    SILENT = -1
    UNLIKE = 0
    APART = 1
    ALIKE = 2  # as different entities often are
    NEAR = 3  # a typo, or a short form
    RIVAL = 4  # two values in their own right, which no third that is near both can reconcile
    SAME = 5


@dataclass(frozen=True)
class Level:
    grade: Grade
    sql: str
    m: float
    u: float = 1.0
    by: str | None = None

    @property
    def is_null(self) -> bool:
        return self.m == self.u == 1


@dataclass(frozen=True)
class Comparison:
    has: str  # whether a record has the field, with {} for the side's ending
    levels: list[Level]


SILENT, UNLIKE, APART, ALIKE, NEAR, RIVAL, SAME = Grade
_GENERATION = 14 * 365


def _same(field: str) -> str:
    return f"{field}_l = {field}_r"


def _either(sql: str) -> str:
    """With {a} and {b} for the two sides, either way round."""
    return f"(({sql.format(a='l', b='r')}) OR ({sql.format(a='r', b='l')}))"


def _edits(one: str, other: str, most: int | str) -> str:
    """The cheap tests spare most pairs the dear one."""
    cheap = f"abs(length({one}) - length({other})) <= {most} AND jaccard({one}, {other}) >= 0.5"
    return f"(CASE WHEN {cheap} THEN damerau_levenshtein({one}, {other}) <= {most} ELSE false END)"


def _typo(one: str, other: str) -> str:
    return _edits(one, other, f"(CASE WHEN greatest(length({one}), length({other})) > 6 THEN 2 ELSE 1 END)")


def _garbled(one: str, other: str) -> str:
    """Much the same letters, in whatever order."""
    lengths = f"least(length({one}), length({other})) > 2 AND abs(length({one}) - length({other})) <= 2"
    return f"({lengths} AND (jaccard({one}, {other}) >= 0.7 OR jaro_winkler_similarity({one}, {other}) >= 0.86))"


def _crossed() -> str:
    """The given name and the surname have changed places, as far as can be seen."""
    lacking = "given_{b} IS NULL OR surname_{a} IS NULL"
    other_way = f"{lacking} OR {_garbled('surname_{a}', 'given_{b}')} OR {_typo('surname_{a}', 'given_{b}')}"
    return _either(f"given_{{a}} = surname_{{b}} AND ({other_way})")


def _given() -> Comparison:
    established = (
        "least(bearers_l, bearers_r) >= 3 AND greatest(bearers_l, bearers_r) < 6 * least(bearers_l, bearers_r)"
    )
    ending = _either("given_{a} IN (given_{b} || 'a', given_{b} || 'e') AND is_listed_{b}")
    gendered = f"{ending} OR regexp_replace(given_l, 'o$', 'a') = regexp_replace(given_r, 'o$', 'a')"
    short = _either("list_contains(stands_for_{a}, given_{b}) OR given_{a} = first_given_{b} AND length(given_{a}) > 2")
    initial = _either("length(given_{a}) = 1 AND starts_with(given_{b}, given_{a})")
    typo, consonants = _typo("given_l", "given_r"), "regexp_replace(given_{}, '[aeiouy]', '', 'g')"
    reordered = "length(given_l) = length(given_r) AND jaccard(given_l, given_r) = 1"
    plausible = (  # as a name of its own
        "NOT (is_listed_l OR is_listed_r OR greatest(bearers_l, bearers_r) > 2) OR left(given_l, 1) <> left(given_r, 1) "
        f"OR least(length(given_l), length(given_r)) <= 5 AND {consonants.format('l')} = {consonants.format('r')}"
    )
    return Comparison(
        "length(given{0}) > 1 AND coalesce(len(stands_for{0}), 0) < 2",
        [
            Level(SILENT, initial, 0.1, 0.02),
            Level(SAME, f"{_same('given')} OR {_same('whole')}", 0.7, by="given"),
            Level(SAME, _either("given_{a} = surname_{b} AND surname_{a} = given_{b}"), 0.4, by="given"),
            Level(NEAR, f"{short} OR {_crossed()}", 0.3, by="given"),
            Level(SILENT, "given_l IS NULL OR given_r IS NULL", 1),
            Level(RIVAL, f"is_listed_l AND is_listed_r OR {established} OR {gendered}", 0.03),
            Level(SAME, f"{reordered} AND length(given_l) > 4 AND {_edits('given_l', 'given_r', 1)}", 0.4, by="given"),
            Level(ALIKE, f"{typo} AND NOT ({reordered}) AND ({plausible})", 0.3, by="given"),
            Level(NEAR, typo, 0.4, by="given"),
            Level(ALIKE, _garbled("given_l", "given_r"), 0.1, by="given"),
            Level(APART, "jaccard(given_l, given_r) >= 0.5 AND NOT (is_listed_l AND is_listed_r)", 0.04, 0.05),
            Level(UNLIKE, "ELSE", 0.05),
        ],
    )


def _surname() -> Comparison:
    return Comparison(
        "length(surname{0}) > 1",
        [
            Level(SILENT, _either("length(surname_{a}) = 1 AND starts_with(surname_{b}, surname_{a})"), 0.1, 0.02),
            Level(SAME, f"{_same('surname')} OR {_same('whole')}", 0.7, by="surname"),
            Level(NEAR, f"whole_l IS NOT NULL AND whole_r IS NOT NULL AND {_crossed()}", 0.4, by="surname"),
            Level(APART, _crossed(), 0.1, 0.1),  # a lone name, which has been weighed as the given one
            Level(SILENT, "surname_l IS NULL OR surname_r IS NULL", 1),
            Level(NEAR, _typo("surname_l", "surname_r"), 0.25, by="surname"),
            Level(
                ALIKE,
                f"{_garbled('surname_l', 'surname_r')} OR list_has_any(surnames_l, surnames_r)",
                0.05,
                by="surname",
            ),
            Level(UNLIKE, "ELSE", 0.05),
        ],
    )


def _birth() -> Comparison:
    days, typo = "abs(date_diff('day', born_l, born_r))", _edits("birth_l", "birth_r", 1)
    turned = "birth_l = concat(left(birth_r, 4), right(birth_r, 2), substr(birth_r, 5, 2))"
    return _plain(
        "birth",
        Level(SAME, _same("birth"), 0.75, by="birth"),
        Level(APART, f"{days} >= {_GENERATION} AND {typo}", 0.01, 5, by="birth"),
        Level(NEAR, f"{turned} OR {typo}", 0.1, 25, by="birth"),
        Level(
            ALIKE, f"{days} <= 100 OR {days} <= 3653 AND right(birth_l, 4) = right(birth_r, 4)", 0.08, 160, by="birth"
        ),
        Level(ALIKE, f"{days} <= 400 OR {days} IS NULL AND {_edits('birth_l', 'birth_r', 2)}", 0.03, 500, by="birth"),
        Level(APART, f"{days} < {_GENERATION}", 0.015, 0.35),
        Level(UNLIKE, "ELSE", 0.015, 0.6),
    )


def _email(fields: Collection[str]) -> Comparison:
    near = f"(CASE WHEN jaro_similarity(email_l, email_r) > 0.75 THEN {_edits('email_l', 'email_r', 4)} ELSE false END)"
    own = "contains(mailbox_{a}, given_{a}) AND length(given_{a}) > 2"
    rivals = f"given_l <> given_r AND {own.format(a='l')} AND {own.format(a='r')} AND mailbox_l <> mailbox_r"
    # Namesakes' addresses differ in their numbers or their hosts.
    like_namesakes = (
        "email_digits_l <> email_digits_r AND regexp_replace(email_l, '[0-9._-]', '', 'g') = "
        "regexp_replace(email_r, '[0-9._-]', '', 'g')"
    )
    return _plain(
        "email",
        Level(SAME, _shared("email", fields), 0.7, by="email"),
        *[Level(UNLIKE, rivals, 0.1)] * ("given" in fields),
        Level(ALIKE, like_namesakes, 0.02, 0.02),
        Level(NEAR, f"{near} AND {_edits('email_l', 'email_r', 2)}", 0.12, 30, by="email"),
        Level(NEAR, near, 0.05, 2, by="domain"),
        Level(ALIKE, f"{_same('mailbox')} OR jaro_similarity(email_l, email_r) > 0.85", 0.03, 0.01),
        Level(UNLIKE, "ELSE", 0.1),
    )


def _shared(field: str, fields: Collection[str]) -> str:
    return f"list_has_any({field}_list_l, {field}_list_r)" if f"{field}_list" in fields else _same(field)


def _plain(field: str, *levels: Level) -> Comparison:
    silent = Level(SILENT, f"{field}_l IS NULL OR {field}_r IS NULL", 1)
    return Comparison(f"{field}{{0}} IS NOT NULL", [silent, *levels])


def comparisons(fields: Collection[str]) -> dict[str, Comparison]:
    """Those for which there are `fields`."""
    street = "(list_has_any(street_words_l, street_words_r) OR jaro_winkler_similarity(street_l, street_r) >= 0.9)"
    firm_typo = (
        f"{_same('marks')} AND least(length(company_l), length(company_r)) > 5 AND {_typo('company_l', 'company_r')}"
    )
    gap = "abs(serial_l - serial_r)"  # a last digit may be a check digit, and two may have changed places
    issued_together = f"{gap} < 20 OR {gap} < 100 AND right(identifier_l, 2) <> reverse(right(identifier_r, 2))"
    every = {
        "given": _given(),
        "surname": _surname(),
        "birth": _birth(),
        "email": _email(fields),
        "company": _plain(
            "company",
            Level(SAME, _same("company"), 0.7, by="company"),
            Level(NEAR, firm_typo, 0.15, 2, by="company"),
            Level(ALIKE, "jaro_winkler_similarity(company_l, company_r) >= 0.88", 0.1, 0.005),
            Level(UNLIKE, "ELSE", 0.05),
        ),
        "identifier": _plain(
            "identifier",
            Level(SAME, _shared("identifier", fields), 0.85, by="identifier"),
            Level(ALIKE, issued_together, 0.02, 0.01),
            Level(NEAR, f"length(identifier_l) > 5 AND {_edits('identifier_l', 'identifier_r', 1)}", 0.07, 0.0002),
            Level(UNLIKE, "ELSE", 0.06),
        ),
        "phone": _plain(
            "phone",
            Level(SAME, _shared("phone", fields), 0.7, by="phone"),
            Level(NEAR, f"{_edits('phone_l', 'phone_r', 1)} OR right(phone_l, 7) = right(phone_r, 7)", 0.07, 0.0005),
            Level(UNLIKE, "ELSE", 0.23),
        ),
        "address": _plain(
            "address",
            Level(SAME, _same("address"), 0.5, by="address"),
            Level(NEAR, f"{street} AND (house_l IS NULL OR house_r IS NULL OR {_same('house')})", 0.25, 0.0005),
            Level(ALIKE, street, 0.08, 0.005),
            Level(UNLIKE, "ELSE", 0.17),
        ),
        "city": Comparison(  # one comparison, since a postcode implies its city
            "coalesce(city{0}, postcode{0}) IS NOT NULL",
            [
                Level(SAME, _same("postcode"), 0.7, by="postcode"),
                Level(SAME, _same("city"), 0.7, by="city"),
                Level(NEAR, f"{_typo('city_l', 'city_r')} OR {_garbled('city_l', 'city_r')}", 0.4, by="city"),
                Level(SILENT, "(city_l IS NULL OR city_r IS NULL) AND (postcode_l IS NULL OR postcode_r IS NULL)", 1),
                Level(UNLIKE, "ELSE", 0.12),
            ],
        ),
    }
    for field in ("sex", "middle", "suffix"):
        every[field] = _plain(field, Level(SAME, _same(field), 0.95, 0.5), Level(UNLIKE, "ELSE", 0.05, 0.5))
    return {field: comparison for field, comparison in every.items() if field in fields}
