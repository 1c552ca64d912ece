"""A value as text in its declared format, with the rules that keep the text from saying less than the value."""

import re

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import DATE, DATES, INTEGER, NUMBERS, TEXT, TIMESTAMP, Kind
from dwtools.dialects import Expression, as_text, cast, shifted, try_cast
from dwtools.propagation.options import Layout
from dwtools.propagation.rows import Field, Rows

TIMES = DATES | {Kind.TIME}
DIRECTIVE = re.compile(r"(%[-:]?.?)", re.DOTALL)
_KNOWN = {f"%{code}" for code in "Y y m d j b B a A H I M S f g p -d -m -H -I %".split()}  # noqa: SIM905
_ZONES = {"%z": "+0000", "%:z": "+00:00", "%Z": "UTC"}  # an instant is written in UTC
_SHORT = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S"}
_NEEDS = {"decimals": NUMBERS, "sign": NUMBERS, "date_format": TIMES, "booleans": {Kind.BOOLEAN}}


def check_options(rows: Rows, field: Field) -> None:
    """Refuse an option that does not suit its column's type, since it would do nothing."""
    for option, kinds in _NEEDS.items():
        if getattr(field.options, option) is not None and field.type.kind not in {*kinds, Kind.UNKNOWN}:
            raise rows.mistake(
                field, f"is {field.type}, to which {option}= does not apply. Leave it out, or set type=."
            )


def format_value(rows: Rows, field: Field, layout: Layout) -> Expression:
    """Return a column's values as text in their format. NULL stays NULL."""
    kind = field.type.kind
    if kind in NUMBERS:
        return rows.let(_number(rows, field, layout))
    if kind in TIMES:
        return _time(rows, field, layout)
    if kind is Kind.BOOLEAN:
        yes, no = booleans_of(field, layout) or ("true", "false")
        return rows.let(sa.case((field.value, yes), (~field.value, no)))
    return rows.let(as_text(field.value, field.type))


def booleans_of(field: Field, layout: Layout) -> tuple[str, str] | None:
    return (field.options.booleans or layout.booleans) if field.type.kind is Kind.BOOLEAN else None


def digits(rows: Rows, field: Field) -> Expression:
    """Return a number as text with a point, no exponent, and its declared decimals."""
    text = rows.let(as_text(field.value, field.type))
    wanted = field.options.decimals
    is_float = field.type.kind is Kind.FLOAT
    if is_float:
        text = _float_digits(rows, field, text)
    if wanted is None or (wanted == field.type.scale and not is_float):
        return text
    whole = func.split_part(text, ".", 1)
    fraction = rows.let(func.rtrim(func.split_part(text, ".", 2), "0"))
    if is_float or wanted < field.type.scale:
        advice = "Round it in a query, or raise decimals=."
        rows.refuse(field, func.length(fraction) > wanted, f"the value has more decimals than {wanted}. {advice}")
    return rows.let(joined(whole, ".", func.rpad(fraction, wanted, "0")) if wanted else whole)


def _float_digits(rows: Rows, field: Field, text: Expression) -> Expression:
    """Return a float's `text`, which is the shortest that reads back exactly, without its exponent."""
    rows.refuse(field, ~func.isfinite(field.value), "the value is NaN or infinite. Make it NULL in a query.")
    mantissa = func.split_part(text, "e", 1)
    power = try_cast(func.split_part(text, "e", 2), INTEGER)
    plain = func.concat(sa.case((field.value < 0, "-")), shifted(func.ltrim(mantissa, "-"), power))
    text = rows.let(sa.case((func.contains(text, "e"), plain), else_=text))
    if field.options.decimals is not None:  # zero gets no sign, as it would when -0.001 was rounded
        text = rows.let(sa.case((field.value == 0, "0"), else_=text))
    return text


def _number(rows: Rows, field: Field, layout: Layout) -> Expression:
    text = digits(rows, field)
    options = field.options
    if options.implied:
        text = func.regexp_replace(func.replace(text, ".", ""), r"^(-?)0+(\d)", r"\1\2")
    elif layout.decimal != ".":
        text = func.replace(text, ".", layout.decimal)
    if options.sign is None:
        return text
    sign = sa.case((field.value < 0, "-"), else_="+")
    size = func.ltrim(text, "-")
    if options.sign == "none":
        rows.refuse(field, field.value < 0, "the value is negative, and has no place for a sign. Change sign=.")
        return size
    return joined(sign, size) if options.sign == "leading" else joined(size, sign)


def format_of(field: Field, layout: Layout) -> str | None:
    """Return the format that is declared for a date or a time, if any."""
    usual = {Kind.DATE: layout.date_format}
    usual |= dict.fromkeys([Kind.TIMESTAMP, Kind.TIMESTAMPTZ], layout.timestamp_format or layout.date_format)
    format = field.options.date_format or usual.get(field.type.kind)
    return DIRECTIVE.sub(lambda found: _SHORT.get(found[0], found[0]), format) if format else None


def as_timestamp(field: Field) -> Expression:
    """Return a date or time as a timestamp. An instant is in UTC, and a time is on the day that `strptime` assumes."""
    if field.type.kind is Kind.TIME:
        return cast("1900-01-01", DATE).op("+")(field.value)
    if field.type.kind is Kind.TIMESTAMPTZ:
        return func.make_timestamp(func.epoch_us(field.value))
    return cast(field.value, TIMESTAMP)


def _time(rows: Rows, field: Field, layout: Layout) -> Expression:
    format = format_of(field, layout)
    is_instant = field.type.kind is Kind.TIMESTAMPTZ
    if format is None:
        text = joined(cast(as_timestamp(field), TEXT), "+00:00") if is_instant else cast(field.value, TEXT)
        return rows.let(func.replace(text, " ", "T") if layout.format == "jsonl" else text)
    used = set(DIRECTIVE.findall(format))
    if not used or used - _KNOWN - _ZONES.keys():
        known = " ".join(sorted({*_KNOWN, *_ZONES, *_SHORT}, key=str.lower))
        raise rows.mistake(field, f"has the format {format!r}. Write one such as '%d.%m.%Y', from: {known}")
    if used & _ZONES.keys() and not is_instant:
        raise rows.mistake(
            field, f"is {field.type}, which has no time zone for {format!r}. Give it its own date_format=."
        )
    pattern = DIRECTIVE.sub(lambda found: _ZONES.get(found[0], found[0]), format)
    value = rows.let(as_timestamp(field))
    text = rows.let(func.strftime(value, pattern))
    is_lost = rows.let(func.try_strptime(text, pattern).is_distinct_from(value))  # the text must read back as the value
    for cause, test in _causes_of_loss(value, used).items():
        advice = "Change the format, or cut the value in a query."
        rows.refuse(field, is_lost & test, f"the value has {cause} that {format!r} cannot tell. {advice}")
    return text


def _causes_of_loss(value: Expression, used: set[str]) -> dict[str, Expression]:
    """Return, in words, what a format with the `used` directives may lose of a value, each with its test."""
    causes: dict[str, Expression] = {}
    if "%y" in used and "%Y" not in used:
        causes["a year outside 1969 to 2068"] = ~func.year(value).between(1969, 2068)
    if not used & {"%H", "%I", "%-H", "%-I"}:
        causes["a time of day"] = value != func.date_trunc("day", value)
    elif "%f" not in used:
        causes["a fraction of a second"] = value != func.date_trunc("millisecond" if "%g" in used else "second", value)
    causes["a part"] = ~sa.or_(sa.false(), *causes.values())
    return causes


def joined(*parts: Expression | str) -> Expression:
    """Return the parts as one text, which is NULL if any is."""
    text = sa.literal(parts[0]) if isinstance(parts[0], str) else parts[0]
    for part in parts[1:]:
        text = text.op("||")(part)
    return text
