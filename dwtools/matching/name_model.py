"""How names are compared. A typo must be told from another name, such as a twin's."""

from collections.abc import Collection

from dwtools.matching.levels import (
    ALIKE,
    APART,
    NEAR,
    RIVAL,
    SAME,
    SILENT,
    UNLIKE,
    Comparison,
    Level,
    close,
    edits,
    either,
    established,
    garbled,
    same,
    typo_of,
)


def _crossed(exactly: bool = True) -> str:
    """Return a test that the given name and the surname have changed places, as far as can be seen."""
    one_way = "given_{a} = surname_{b}" if exactly else close("given_{a}", "surname_{b}")
    return either(
        f"{one_way} AND (given_{{b}} IS NULL OR surname_{{a}} IS NULL OR {close('surname_{a}', 'given_{b}')})"
    )


def given_names(fields: Collection[str]) -> Comparison:
    ending = either("given_{a} IN (given_{b} || 'a', given_{b} || 'e') AND is_listed_{b}")
    gendered = f"{ending} OR regexp_replace(given_l, 'o$', 'a') = regexp_replace(given_r, 'o$', 'a')"
    short = either("list_contains(stands_for_{a}, given_{b}) OR given_{a} = first_given_{b} AND length(given_{a}) > 2")
    initial = either("length(given_{a}) = 1 AND starts_with(given_{b}, given_{a})")
    typo = typo_of("given_l", "given_r")
    consonants = "regexp_replace(given_{}, '[aeiouy]', '', 'g')"
    reordered = "length(given_l) = length(given_r) AND jaccard(given_l, given_r) = 1"
    is_usual = "is_listed_l OR is_listed_r OR greatest(given_owners_l, given_owners_r) > 2"
    plausible = (  # as a name of its own
        f"NOT ({is_usual}) OR is_sayable_l AND is_sayable_r OR given_l[1] <> given_r[1] "
        f"OR least(length(given_l), length(given_r)) <= 5 AND {consonants.format('l')} = {consonants.format('r')}"
    )
    # Either could be a name, and nothing shows one of them to be the usual spelling.
    unusual = f"is_sayable_l AND is_sayable_r AND {typo} AND NOT (({is_usual}) AND {edits('given_l', 'given_r', 1)})"
    if "email" in fields:
        signed = either("contains(mailbox_{a}, given_{a}) OR contains(mailbox_{a}, given_{b})")
        unusual += f" AND NOT coalesce({same('email')} AND {signed}, false)"
    return Comparison(
        "length(given) > 1 AND coalesce(len(stands_for), 0) < 2",
        [
            Level(SILENT, initial, 0.1, 0.02),
            Level(SAME, f"{same('given')} OR {same('whole')}", 0.7, by="given"),
            Level(SAME, either("given_{a} = surname_{b} AND surname_{a} = given_{b}"), 0.4, by="given"),
            Level(NEAR, f"{short} OR {_crossed()}", 0.3, by="given"),
            Level(SILENT, "given_l IS NULL OR given_r IS NULL", 1),
            Level(RIVAL, f"is_listed_l AND is_listed_r OR {established('given')} OR {gendered}", 0.03),
            Level(RIVAL, unusual, 0.3, by="given"),
            Level(SAME, f"{reordered} AND length(given_l) > 4 AND {edits('given_l', 'given_r', 1)}", 0.4, by="given"),
            Level(ALIKE, f"{typo} AND NOT ({reordered}) AND ({plausible})", 0.3, by="given"),
            Level(NEAR, typo, 0.4, by="given"),
            Level(ALIKE, garbled("given_l", "given_r"), 0.1, by="given"),
            Level(ALIKE, _crossed(exactly=False), 0.1, 0.002),
            Level(APART, "jaccard(given_l, given_r) >= 0.5 AND length(given_l) <= 24", 0.04, 0.05),
            Level(UNLIKE, "ELSE", 0.05),
        ],
    )


def surnames() -> Comparison:
    return Comparison(
        "length(surname) > 1",
        [
            Level(SILENT, either("length(surname_{a}) = 1 AND starts_with(surname_{b}, surname_{a})"), 0.1, 0.02),
            Level(SAME, f"{same('surname')} OR {same('whole')}", 0.7, by="surname"),
            Level(NEAR, f"whole_l IS NOT NULL AND whole_r IS NOT NULL AND {_crossed()}", 0.4, by="surname"),
            Level(APART, _crossed(), 0.1, 0.1),  # a lone name, which has been weighed as the given one
            Level(SILENT, "surname_l IS NULL OR surname_r IS NULL", 1),
            Level(UNLIKE, established("surname"), 0.05),
            Level(NEAR, typo_of("surname_l", "surname_r"), 0.25, by="surname"),
            Level(
                ALIKE,
                f"{garbled('surname_l', 'surname_r')} OR list_has_any(surnames_l, surnames_r)",
                0.05,
                by="surname",
            ),
            Level(APART, _crossed(exactly=False), 0.1, 0.1),
            Level(UNLIKE, "ELSE", 0.05),
        ],
    )
