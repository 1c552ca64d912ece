"""Common names and words. They tell what a column holds, and a misspelt name from another name."""

import re
import unicodedata
from functools import cache
from importlib.resources import files

TITLES = "mr|mrs|ms|miss|mx|dr|prof|sir|rev|herr|frau|mme|mlle|sra"
SEXES = {"m": "mr|sir|herr", "f": "mrs|ms|miss|frau|mme|mlle|sra"}  # the titles that tell one
SHARED_MAILBOXES = (
    ".*family.*|.*familie.*|home|info|office|admin|sales|contact|reception|hello|enquiries|accounts|support|team|mail"
)
SUFFIXES = "jr|jnr|junior|sr|snr|senior|ii|iii|iv"
LEGAL_FORMS = (
    "inc|incorporated|ltd|limited|llc|llp|plc|corp|corporation|co|company|gmbh|ag|kg|sa|sarl|sas|srl|spa|bv|nv|ab|oy|"
    "pty|ltda"
)
STREET_WORDS = (
    "street|st|road|rd|avenue|ave|av|lane|ln|drive|dr|place|pl|court|ct|crescent|cres|circuit|close|way|terrace|"
    "boulevard|blvd|square|sq|highway|hwy|apartment|apt|flat|unit|suite|rue|calle|avenida|avda|via|rua|strasse|str|"
    "weg|straat"
)
_ONSET = "[b-df-hj-np-tv-z]|[bcdfgkpt]r|[bcfg]l|[bcdkpstwz]h|chr|s[ckptv]"
_VOWEL = "[aeiouy]|a[aeiuy]|e[aeioy]|i[aeo]|o[aeouy]|u[aei]"
_CODA = "[bdfhklmnprstvxz]|[cst]h|ck|ff|ll|nn|ss|tt|n[dgkt]|l[df]|r[dklnt]"
_BETWEEN = f"([lmnrs]|sh)?({_ONSET})|bb|cc|ck|dd|ff|gg|pp|tt|[dht][lmnw]"
SAYABLE = f"({_ONSET})?({_VOWEL})(({_BETWEEN})({_VOWEL}))*({_CODA})?"  # as a name is, and many a typo is not


def _text(name: str) -> str:
    return (files(__package__) / "words" / f"{name}.txt").read_text(encoding="utf-8")


@cache
def listed(name: str) -> frozenset[str]:
    """Return one of the word lists: "given_names", "surnames" or "cities"."""
    return frozenset(_text(name).split())


@cache
def nicknames() -> dict[str, list[str]]:
    """Return, for each short form or other spelling, the names that it may stand for."""
    found: dict[str, list[str]] = {}
    for name, *forms in map(str.split, _text("nicknames").splitlines()):
        for form in forms:
            found.setdefault(form, []).append(name)
    return found


def words_of(text: str) -> list[str]:
    """Return a text's words, in lower case and without accents."""
    bare = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    return re.findall(r"[^\W_]+", bare.casefold())
