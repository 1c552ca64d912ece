"""What may be shown of a message that may quote a value, with quotes or without."""

import re

CUT = "(a value)"
_WORD = re.compile(r"([A-Za-z]+(?:['/-][A-Za-z]+)*)(?:,? +|[.!]?$|(?=[:.] ))")
# The words of which databases and libraries make their errors. Any other may be a value.
_VOCABULARY = frozenset(
    """
    a aborted access add addition adding after aggregate aliases all allocate allowed already alter ambiguous an and any
    append are argument arguments arithmetic array as assign assigned at attached attempt attempted attempting
    authentication available back backend bad base be because been before begin being between bigint binary bind blob
    block boolean bound bounds buffer but by byte bytes calculate call can can't canceled canceling cancelled cannot
    cast casting catalog change changed char character characters check clause close closed code codec collation column
    columns command commands commit compare compared complex concurrent condition conflict conflicted conflicts connect
    connection constraint constraints contain contains conversion convert converted converting copy corrupt could
    couldn't create current cursor data database date date/time datetime day deadlock decimal decode decompress default
    defined definition delete denied depend dependency depends detected did different digits directory disk divide
    division do does doesn't domain double drop due duplicate during dynamic element empty encode encoding encountered
    end entry enum equivalent error escape exceed exceeded exceeds exception execute executing execution exist existing
    exists expected expired exponent expression extension failed failure fetch field file find fit float for foreign
    format found from full function generated geometry given got group had has have hexadecimal hour identifier identity
    ignored illegal in incompatible incomplete incorrect index indices infinity input insert instead int integer
    internal interrupted interval into invalid is isn't it items its json key large length limit list literal load lock
    locked logarithm login long longer lost malformed many map mark match matching materialized maximum memory mismatch
    missing mode modify month more multiple multiplication must name near negative nested new no non-null not not-null
    null number numeric object objects occurred of offload offset on one only open operand operation operator option or
    other out out-of-range output overflow owner parameter parameters parse parsing partition path pattern permission
    permitted policy populated position precision prepare primary privilege privileges procedure process protocol query
    quotation range read read-only reading received recognized record reference referenced references refused regular
    relation remote representation request required requires result resulted results returned role rollback root row
    row-level rows rule same scalar scale schema security select sequence serialize server session set should single
    size smallint snapshot source space specification specified sql square stack start state statement store stream
    string struct subquery subscript substring subtraction such support supported switch syntax system table take target
    temporary terminated text than that the there this time timed timeout timestamp timezone to token too transaction
    transliterate trigger truncate truncated truncation type types unable unclosed undefined underflow unexpected
    unicode unique unit unknown unrecognized unsupported unterminated until update use used user using uuid valid value
    values varchar variable view violated violates violation was were when where which while with within without would
    write writing wrong xml year zero zone
    """.split()  # noqa: SIM905
)


def safe_start(message: str) -> str:
    """Return the start of a message, up to its first number, quote, bracket or word that errors are not made of."""
    end = 0
    while word := _WORD.match(message, end):
        is_like_a_name = end > 0 and word[1].istitle()  # such as Long or Page
        if is_like_a_name or word[1].lower() not in _VOCABULARY:
            break
        end = word.end()
    return message[:end]


def redacted(message: str) -> str:
    """Return the safe start of a message, and a mark in place of the rest."""
    start = safe_start(message)
    return message if start == message else f"{start.rstrip()} {CUT}".lstrip()
