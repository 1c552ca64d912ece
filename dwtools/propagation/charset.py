"""What an encoding can hold, and how much room it takes, as SQL."""

from collections.abc import Iterable
from functools import cache
from itertools import groupby

from sqlalchemy import func

from dwtools.core.errors import ConfigError
from dwtools.dialects import Expression
from dwtools.propagation.options import Layout

_MARKED = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}  # names that imply a byte order mark
_SHIFTING = ("iso2022", "hz", "utf-7")  # a character's size depends on those before it
_NOT_FOR_FILES = ("idna", "punycode", "unicode-escape", "raw-unicode-escape")


class Charset:
    """A file's encoding. Making one refuses an encoding that does not suit the layout."""

    def __init__(self, layout: Layout, file: str) -> None:
        self.name = _MARKED.get(layout.encoding, layout.encoding)
        self.has_bom = layout.encoding in _MARKED if layout.bom is None else layout.bom
        self.unit = {"utf-16": "two-byte unit", "utf-32": "character"}.get(self.name[:6], "byte")
        is_measured = any(column.width for column in (layout.columns or {}).values())
        if self.name in _NOT_FOR_FILES or (is_measured and self.name.startswith((*_SHIFTING, "gb18030"))):
            raise ConfigError(f"{file} cannot be laid out in {self.name}. Choose another encoding=.", option="encoding")
        if self.has_bom and not self.name.startswith("utf"):
            raise ConfigError(f"{file}: {self.name} has no byte order mark. Leave out bom=.", option="bom")
        for option in ("delimiter", "quote", "escape"):
            if (mark := getattr(layout, option)) and mark.encode(self.name, "ignore").decode(self.name) != mark:
                raise ConfigError(
                    f"{file}: {self.name} lacks the character of {option}=. Choose another.", option=option
                )

    def lacks(self, text: Expression) -> Expression | None:
        """Return whether a text has a character that would not read back, or None if the encoding has them all."""
        if self.name.startswith(("utf", "gb18030")):
            return None
        return func.regexp_matches(text, f"[^{''.join(_by_size(self.name).values())}]")

    def size(self, text: Expression) -> Expression:
        """Return the room that a text takes, in the encoding's `unit`."""
        if self.name == "utf-8":
            return func.strlen(text)
        if self.name.startswith("utf-16"):
            return utf16_size(text)
        total: Expression = func.length(text)
        if self.name.startswith("utf"):
            return total
        for size, ranges in _by_size(self.name).items():
            if size > 1:
                total += (size - 1) * _count(text, ranges)
        return total

    def is_one_unit(self, character: str) -> bool:
        return len(character.encode(self.name, "ignore")) == len(" ".encode(self.name))


def utf16_size(text: Expression) -> Expression:
    return func.length(text) + _count(text, r"\x{10000}-\x{10ffff}")


def _count(text: Expression, ranges: str) -> Expression:
    return func.length(text) - func.length(func.regexp_replace(text, f"[{ranges}]", "", "g"))


@cache
def _by_size(encoding: str) -> dict[int, str]:
    """Return the characters that an encoding gives back unchanged, as ranges of a regular expression, by size."""
    every = "".join(map(chr, range(0x30000 if encoding.startswith(("big5hk", "euc_jis", "shift_jis")) else 0x10000)))
    sizes: dict[int, list[int]] = {}
    for character in sorted(set(every.encode(encoding, "ignore").decode(encoding, "ignore"))):
        encoded = character.encode(encoding, "ignore")
        if encoded.decode(encoding, "ignore") == character:
            sizes.setdefault(len(encoded), []).append(ord(character))
    return {size: _ranges(points) for size, points in sizes.items()}


def _ranges(points: Iterable[int]) -> str:
    """Return sorted code points as the inside of a regular expression's character class."""
    runs = ([point for _, point in run] for _, run in groupby(enumerate(points), lambda pair: pair[1] - pair[0]))
    return "".join(rf"\x{{{run[0]:x}}}-\x{{{run[-1]:x}}}" for run in runs)
