"""The formats that are lines of text: CSV, fixed width and JSON Lines. A whole line is one SQL expression."""

import gzip
import io
import json
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import pyarrow as pa
import sqlalchemy as sa
from pyarrow import compute
from sqlalchemy import func

from dwtools.core.names import plural
from dwtools.core.types import NUMBERS, TEXT, Kind
from dwtools.dialects import Expression, cast
from dwtools.propagation.charset import Charset
from dwtools.propagation.formatting import booleans_of, format_value, joined
from dwtools.propagation.options import Layout
from dwtools.propagation.rows import Field, Rows
from dwtools.tables.export import FORMULA, HARMLESS

_BREAKS = "\r\n\v\f\x85\u2028\u2029"  # at each of which some reader ends a line


def write_lines(path: Path, rows: Rows, layout: Layout) -> None:
    charset = Charset(layout, rows.file)
    parts = [rows.header(has_widths=layout.format == "fixed"), rows] if layout.header else [rows]
    lines = [(part, _Line(part, layout, charset).build()) for part in parts]
    is_zipped = rows.file.lower().endswith(".gz")
    with (
        path.open("wb") as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) if is_zipped else nullcontext(file) as binary,
        io.TextIOWrapper(binary, charset.name, newline="") as text,
    ):
        text.write("\ufeff" if charset.has_bom else "")
        for part, line in lines:
            for batch in part.batches([line]):
                together = pa.LargeListArray.from_arrays([0, len(batch)], batch.column(0).cast(pa.large_string()))
                text.write(compute.binary_join(together, pa.scalar("", pa.large_string()))[0].as_py())


class _Line:
    """Builds the SQL for one line of a file, and adds to `rows` the rules that each value must keep."""

    def __init__(self, rows: Rows, layout: Layout, charset: Charset) -> None:
        self.rows = rows
        self.layout = layout
        self.charset = charset

    def build(self) -> Expression:
        layout = self.layout
        # How each format writes a field, and what it puts before, between and after the fields.
        ways: dict[object, tuple[Callable[[Field, Expression], Expression], str, str, str]] = {
            "csv": (self._delimited, "", layout.delimiter, ""),
            "fixed": (self._fixed, "", "", ""),
            "jsonl": (self._json_member, "{", ",", "}"),
        }
        write, start, between, end = ways[layout.format]
        texts = [self.rows.let(write(field, format_value(self.rows, field, layout))) for field in self.rows.fields]
        for field, text in zip(self.rows.fields, texts, strict=True):
            if (lacking := self.charset.lacks(text)) is not None:
                advice = "Replace it in a query, or change encoding=."
                self.rows.refuse(field, lacking, f"the value has a character that {self.charset.name} lacks. {advice}")
        if layout.format == "csv" and len(texts) == 1:
            blank = "NULL would make an empty line, which readers skip. Set null_text=, or leave the row out."
            self.rows.refuse(self.rows.fields[0], (texts[0] == "") & self.rows.fields[0].value.is_(None), blank)
        return func.concat(start, func.concat_ws(between, *texts), end + layout.line_end)

    def _delimited(self, field: Field, text: Expression) -> Expression:
        """Return a field of a CSV file."""
        layout = self.layout
        null = self._null_text(field)
        has_quote = layout.quote and layout.quote in null and null != layout.quote * 2
        if set(null) & {layout.delimiter, "\r", "\n"} or has_quote:
            problem = "has a null_text= with the delimiter, a quote or a line break. Choose another."
            raise self.rows.mistake(field, problem)
        may_be_formula = field.type.kind is Kind.TEXT and not field.options.is_constant and layout.formulas != "keep"
        if may_be_formula and layout.formulas == "escape":
            text = self.rows.let(sa.case((self._is_formula(text), joined("'", text)), else_=text))
        text = self._fitted(field, text)
        if may_be_formula:
            advice = 'Set formulas="keep" if only a program reads the file, or formulas="escape" to put \' before it.'
            self.rows.refuse(field, self._is_formula(text), f"a spreadsheet would run the text as a formula. {advice}")
        written = self.rows.let(self._quoted(field, text) if layout.quote else self._unquoted(field, text))
        if field.source and (null or not layout.quote):  # few readers tell a quoted marker from a bare one
            self._tell_from_null(field, (text == null) | (written == null))
        return func.coalesce(written, null)

    def _fitted(self, field: Field, text: Expression) -> Expression:
        """Return a CSV field's text within its width, if it has one. It is padded only if that is asked for."""
        if not field.options.width:
            return text
        if field.options.pad or field.options.align:
            return self._padded(field, text)
        self._refuse_too_wide(field, text)
        return text

    def _quoted(self, field: Field, text: Expression) -> Expression:
        """Return a text in quotes, wherever `quoting` asks for them or the text needs them."""
        layout = self.layout
        quote = layout.quote
        escape = None if layout.escape == quote else layout.escape
        inner = _escaped(text, escape, quote) if escape else func.replace(text, quote, quote * 2)
        quoted = joined(quote, inner, quote)
        is_text = field.type.kind not in NUMBERS or field.options.type == "text"
        if layout.quoting == "all" or (layout.quoting == "text" and is_text):
            return quoted
        is_needed = (text == "") | _has(text, layout.delimiter + "\r\n" + quote + (escape or "") + "\ufeff")
        return sa.case((is_needed, quoted), else_=text)

    def _unquoted(self, field: Field, text: Expression) -> Expression:
        """Return a text for a file that has no quotes. Delimiters and line breaks are escaped, or else refused."""
        layout = self.layout
        if layout.escape:
            return _escaped(text, layout.escape, layout.delimiter + "\r\n")
        advice = "Set quote= or escape=, or replace it in a query."
        self.rows.refuse(field, _has(text, layout.delimiter), f"the value holds the delimiter. {advice}")
        self.rows.refuse(field, _has(text, "\r\n"), f"the value holds a line break. {advice}")
        return text

    def _is_formula(self, text: Expression) -> Expression:
        seen = text if self.layout.quote == '"' else func.ltrim(text, '"')  # a spreadsheet would take those for quotes
        return func.regexp_matches(seen, FORMULA) & ~func.regexp_matches(seen, HARMLESS)

    def _fixed(self, field: Field, text: Expression) -> Expression:
        """Return a field of a fixed-width file."""
        null = self._null_text(field)
        width = field.options.width or 0
        if set(null + (field.options.pad or "")) & set(_BREAKS):
            raise self.rows.mistake(field, "has a line break for its null_text= or its pad=. Choose another.")
        if field.type.kind not in NUMBERS:
            self.rows.refuse(field, _has(text, _BREAKS), "the value holds a line break. Replace it in a query.")
        room = width - self.charset.size(sa.literal(null))
        blanks = func.repeat(" ", room)
        marker = joined(blanks, null) if self._is_right(field) else joined(null, blanks)
        written = self._padded(field, text)
        if null:
            too_wide = "the value is NULL, and null_text= is wider than the column. Give it a null_text= of its own."
            self.rows.refuse(field, text.is_(None) & (room < 0), too_wide)
        if field.source:
            self._tell_from_null(field, written == marker)
        return func.coalesce(written, marker)

    def _tell_from_null(self, field: Field, is_alike: Expression) -> None:
        """Refuse a value that would be written just as NULL is.

        A flag that is declared as a mark or a blank gets its blank, and then it is NULL that is refused.
        """
        null = self._null_text(field).strip()
        where = is_alike
        problem = "the value would be written just as NULL is."
        if any(text.strip() == null for text in booleans_of(field, self.layout) or ()):
            where = field.value.is_(None)
            problem = "NULL would be written just as true or false is."
        self.rows.refuse(field, where, f"{problem} Change null_text=, or the value in a query.")

    def _refuse_too_wide(self, field: Field, text: Expression) -> None:
        width = field.options.width or 0
        limit = plural(width, self.charset.unit)
        advice = "Raise width=, or shorten it in a query."
        self.rows.refuse(field, self.charset.size(text) > width, f"the value is wider than {limit}. {advice}")

    def _padded(self, field: Field, text: Expression) -> Expression:
        pad = field.options.pad or " "
        is_right = self._is_right(field)
        is_number = field.type.kind in NUMBERS
        if not self.charset.is_one_unit(pad):
            raise self.rows.mistake(field, f"has a pad= that is not one {self.charset.unit} in {self.charset.name}.")
        if is_number and pad in "0123456789+-.," and not (pad == "0" and is_right):
            raise self.rows.mistake(field, "has a pad= that would change its numbers. Put zeros or spaces before them.")
        self._refuse_too_wide(field, text)
        fill = self.rows.let(func.repeat(pad, field.options.width - self.charset.size(text)))
        if field.type.kind is Kind.TEXT and field.source:
            touches = (func.starts_with if is_right else func.ends_with)(text, pad) & (fill != "")
            problem = f"the text {'starts' if is_right else 'ends'} with its padding, and could not be told from it."
            self.rows.refuse(field, touches, f"{problem} Trim it in a query, or change pad=.")
        if not is_right:
            return self.rows.let(joined(text, fill))
        if is_number and pad == "0":
            signed = joined(func.left(text, 1), fill, func.substr(text, 2))
            return self.rows.let(sa.case((func.left(text, 1).in_(["+", "-"]), signed), else_=joined(fill, text)))
        return self.rows.let(joined(fill, text))

    def _is_right(self, field: Field) -> bool:
        """Return whether a field is aligned to the right, as numbers and zero-padded values are by default."""
        options = field.options
        if options.align:
            return options.align == "right"
        return field.type.kind in NUMBERS or options.pad == "0"

    def _null_text(self, field: Field) -> str:
        return self.layout.null_text if field.options.null_text is None else field.options.null_text

    def _json_member(self, field: Field, text: Expression) -> Expression:
        is_bare = field.type.kind in {*NUMBERS, Kind.BOOLEAN} and not booleans_of(field, self.layout)
        if not is_bare or field.options.type == "text":
            text = cast(func.to_json(text), TEXT)
            for character in (each for each in _BREAKS if not each.isascii()):
                text = func.replace(text, character, rf"\u{ord(character):04x}")
        return func.concat(json.dumps(field.name) + ":", func.coalesce(text, "null"))


def _has(text: Expression, characters: str) -> Expression:
    return func.regexp_matches(text, "[" + "".join(rf"\x{{{ord(each):x}}}" for each in characters) + "]")


def _escaped(text: Expression, escape: str, characters: str) -> Expression:
    for each in escape + characters:
        text = func.replace(text, each, escape + each)
    return text
