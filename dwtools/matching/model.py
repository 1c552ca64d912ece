"""The model: a comparison for each field. In their SQL, a field ends in _l or _r, for the two records of a pair."""

from collections.abc import Collection

from dwtools.matching.levels import (
    ALIKE,
    APART,
    NEAR,
    RIVAL,
    SAME,
    SHARED,
    SILENT,
    UNLIKE,
    Comparison,
    Level,
    edits,
    either,
    established,
    garbled,
    same,
    simple,
    typo_of,
)
from dwtools.matching.name_model import given_names, surnames
from dwtools.matching.vocabulary import SHARED_MAILBOXES

_GENERATION = 14 * 365
_LONGEST = 55  # of identifiers. A longer one is a hash, perhaps of a placeholder, and so settles no doubt.


def _birth() -> Comparison:
    days = "abs(date_diff('day', born_l, born_r))"
    typo = edits("birth_l", "birth_r", 1)
    turned = "birth_l = concat(left(birth_r, 4), right(birth_r, 2), substr(birth_r, 5, 2))"
    return simple(
        "birth",
        Level(SAME, same("birth"), 0.75, by="birth"),
        Level(APART, f"{days} >= {_GENERATION} AND {typo}", 0.01, 5, by="birth"),
        Level(NEAR, f"{turned} OR {typo}", 0.1, 25, by="birth"),
        Level(
            ALIKE, f"{days} <= 100 OR {days} <= 3653 AND right(birth_l, 4) = right(birth_r, 4)", 0.08, 160, by="birth"
        ),
        Level(ALIKE, f"{days} <= 400 OR {days} IS NULL AND {edits('birth_l', 'birth_r', 2)}", 0.03, 500, by="birth"),
        Level(UNLIKE, "ELSE", 0.03),
    )


def _email(fields: Collection[str]) -> Comparison:
    most = "least(4, greatest(length(mailbox_l), length(mailbox_r)) // 3)"  # short ones at one host are all alike
    is_alike = "jaro_similarity(email_l, email_r) > 0.7"
    near = f"(CASE WHEN {is_alike} THEN {edits('email_l', 'email_r', most)} ELSE false END)"
    # Namesakes' addresses differ in their numbers or their hosts.
    renumbered = "email_digits_l <> email_digits_r AND least(length(email_digits_l), length(email_digits_r)) > 0"
    renumbered += " OR mailbox_l <> mailbox_r AND rtrim(mailbox_l, '0123456789') = rtrim(mailbox_r, '0123456789')"
    renumbered += " OR " + either("length(email_digits_{a}) > 1 AND email_digits_{b} = ''")
    miskeyed = edits("domain_l", "domain_r", "least(2, greatest(length(domain_l), length(domain_r)) // 4 - 1)")
    rehosted = f"domain_l <> domain_r AND ({established('domain')} OR NOT {miskeyed})"
    like_namesakes = f"{is_alike} AND ({renumbered}) OR {same('mailbox')} AND {rehosted}"
    # An address that spells the name says less, since the name has been weighed already.
    spelt = "false"
    rivals = "false"
    common = "false"
    if "given" in fields:
        spelt = either("contains(mailbox_{a}, surname_{a}) AND given_{a} || given_{b} || surname_{b} IS NOT NULL")
        rivals = f"({_spell_apart('given')}) OR ({_spell_apart('surname')})"
        initials = "mailbox_l[1] <> mailbox_r[1] AND mailbox_l[2:] = mailbox_r[2:]"
        rivals += f" OR {initials} AND mailbox_l[2:] IN (surname_l, surname_r) AND given_l || given_r IS NULL"
        family = "regexp_replace(mailbox_l, '^the|[^a-z]', '', 'g') IN (surname_l || 's', surname_l || 'es')"
        common = f"{same('email')} AND (regexp_full_match(mailbox_l, '{SHARED_MAILBOXES}') OR {family})"
    return simple(
        "email",
        Level(SHARED, common, 0.7, 0.0005),
        Level(SAME, f"{same('email')} AND {spelt} AND email_digits_l = ''", 0.7, 0.005),
        Level(SAME, f"{same('email')} AND {spelt}", 0.7, 0.0005),
        Level(SAME, _shared("email", fields), 0.7, by="email"),
        Level(UNLIKE, rivals, 0.1),
        Level(ALIKE, like_namesakes, 0.03, 0.1),
        Level(NEAR, f"{spelt} AND {near}", 0.15, 0.004),
        Level(NEAR, f"{near} AND {edits('email_l', 'email_r', 2)}", 0.12, 30, by="email"),
        Level(NEAR, near, 0.05, 0.0003),
        Level(ALIKE, "jaro_similarity(email_l, email_r) > 0.85", 0.03, 0.03),
        Level(UNLIKE, "ELSE", 0.1),
    )


def _spell_apart(part: str) -> str:
    """Return a test that two addresses differ as the two names do, which no typo in one column explains."""
    own = " AND ".join(f"contains(mailbox_{side}, {part}_{side}) AND length({part}_{side}) > 2" for side in "lr")
    return f"{own} AND NOT (contains(mailbox_l, {part}_r) AND contains(mailbox_r, {part}_l))"


def _digits(side: str) -> str:
    return f"list_sort(string_split(identifier_{side}, ''))"


def _shared(field: str, fields: Collection[str]) -> str:
    return f"list_has_any({field}_list_l, {field}_list_r)" if f"{field}_list" in fields else same(field)


def _company() -> Comparison:
    typo = f"{same('marks')} AND least(length(company_l), length(company_r)) > 5"
    typo += f" AND {edits('company_l', 'company_r', 1)}"  # two edits turn East into West
    return simple(
        "company",
        Level(ALIKE, f"{same('company')} AND form_l <> form_r", 0.1, by="company"),
        Level(SAME, same("company"), 0.7, by="company"),
        Level(NEAR, typo, 0.15, 2, by="company"),
        Level(ALIKE, "jaro_winkler_similarity(company_l, company_r) >= 0.88", 0.1, 0.005),
        Level(UNLIKE, "ELSE", 0.05),
    )


def _identifier(fields: Collection[str]) -> Comparison:
    gap = "abs(serial_l - serial_r)"
    miskeyed = f"length(identifier_l) > 5 AND {edits('identifier_l', 'identifier_r', 1)}"
    transposed = f"{gap} > 9 AND {miskeyed} AND {_digits('l')} = {_digits('r')}"
    return simple(
        "identifier",
        Level(NEAR, f"{same('identifier')} AND length(identifier_l) > {_LONGEST}", 0.85, by="identifier"),
        Level(SAME, _shared("identifier", fields), 0.85, by="identifier"),
        Level(SAME, transposed, 0.03, 0.00002),
        Level(ALIKE, f"{gap} < 100", 0.02, 0.01),  # as if issued together. The last may be a check digit.
        Level(NEAR, miskeyed, 0.04, 0.0002),
        Level(UNLIKE, "ELSE", 0.06),
    )


def _phone(fields: Collection[str]) -> Comparison:
    return simple(
        "phone",
        Level(SAME, _shared("phone", fields), 0.7, by="phone"),
        Level(ALIKE, "phone_l[:-3] = phone_r[:-3]", 0.02, 0.0005),  # as an office's extensions are
        Level(NEAR, f"{edits('phone_l', 'phone_r', 1)} OR right(phone_l, 7) = right(phone_r, 7)", 0.07, 0.0005),
        Level(UNLIKE, "ELSE", 0.23),
    )


def _address() -> Comparison:
    street = "(list_has_any(street_words_l, street_words_r) OR jaro_winkler_similarity(street_l, street_r) >= 0.9)"
    return simple(
        "address",
        Level(SAME, same("address"), 0.5, by="address"),
        Level(NEAR, f"{street} AND (house_l IS NULL OR house_r IS NULL OR {same('house')})", 0.25, 0.0005),
        Level(ALIKE, street, 0.08, 0.005),
        Level(ALIKE, f"{same('house')} AND (street_l IS NULL OR street_r IS NULL)", 0.02, 0.01),
        Level(UNLIKE, "ELSE", 0.17),
    )


def _city() -> Comparison:
    """Compare the city and the postcode as one, since a postcode implies its city."""
    return Comparison(
        "coalesce(city, postcode) IS NOT NULL",
        [
            Level(SAME, same("postcode"), 0.7, by="postcode"),
            Level(SAME, same("city"), 0.7, by="city"),
            Level(NEAR, f"{typo_of('city_l', 'city_r')} OR {garbled('city_l', 'city_r')}", 0.4, by="city"),
            Level(SILENT, "(city_l IS NULL OR city_r IS NULL) AND (postcode_l IS NULL OR postcode_r IS NULL)", 1),
            Level(UNLIKE, "ELSE", 0.12),
        ],
    )


def _suffix() -> Comparison:
    """Compare suffixes such as Jr. One that is missing says something too, since a parent's name often has none."""
    return Comparison(
        "false",
        [
            Level(SILENT, "suffix_l IS NULL AND suffix_r IS NULL", 1),
            Level(SAME, same("suffix"), 0.5, 0.25),
            Level(RIVAL, "suffix_l <> suffix_r", 0.05, 0.25),
            Level(APART, "ELSE", 0.45, 0.5),
        ],
    )


def _age(fields: Collection[str]) -> Comparison:
    """Compare ages, unless both records have a birth date. That only ever speaks against a pair."""
    is_silent = "age_l IS NULL OR age_r IS NULL"
    if "birth" in fields:
        is_silent += " OR birth_l || birth_r IS NOT NULL"
    return Comparison(
        "false",
        [
            Level(SILENT, is_silent, 1),
            Level(ALIKE, "abs(age_l - age_r) < 10", 0.5, 0.5),
            Level(UNLIKE, "ELSE", 0.25, 0.5),
        ],
    )


def _same_or_not(field: str) -> Comparison:
    return simple(field, Level(SAME, same(field), 0.95, 0.5), Level(UNLIKE, "ELSE", 0.05, 0.5))


def comparisons(fields: Collection[str]) -> dict[str, Comparison]:
    """Return the comparisons for which there are `fields`."""
    every = {
        "given": given_names(fields),
        "surname": surnames(),
        "birth": _birth(),
        "email": _email(fields),
        "company": _company(),
        "identifier": _identifier(fields),
        "phone": _phone(fields),
        "address": _address(),
        "city": _city(),
        "suffix": _suffix(),
        "age": _age(fields),
        "sex": _same_or_not("sex"),
        "middle": _same_or_not("middle"),
    }
    return {field: comparison for field, comparison in every.items() if field in fields}
