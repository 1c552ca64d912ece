"""Which columns are sensitive, and the mask that is shown in place of their values."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

_DERIVED = re.compile(r"^(dw_(source|previous|current)_)+|(?<=^dw_level)_\d+$")


class _Mask(str):
    def __repr__(self) -> str:
        return str(self)


MASK: str = _Mask("***")


def overlap(one: str, other: str) -> bool:
    """Return whether two dotted names are of one nested field, or of a field and of something that holds it."""
    first, second = (name.casefold().replace("[]", "") + "." for name in (one, other))
    return first.startswith(second) or second.startswith(first)


class Anywhere(str):
    """A name that is declared for every table, so a table need not have it."""


@dataclass(frozen=True)
class Sensitive:
    """The columns whose values must not be shown. Ask with `name in sensitive`.

    Letter case is ignored. A column that dwtools makes from a sensitive one is sensitive too, and so is a nested
    field such as `spouse.ssn`, if any part of its name is.
    """

    names: frozenset[str] = frozenset()
    is_all: bool = False  # the declarations could not be read, so nothing is known to be harmless

    def __contains__(self, name: object) -> bool:
        folded = str(name).casefold()
        own = _DERIVED.sub("", folded)
        spellings = {folded, own, *own.replace("[]", "").split(".")}
        return self.is_all or not self.names.isdisjoint(spellings) or any(overlap(own, each) for each in self.names)

    def __bool__(self) -> bool:
        return self.is_all or bool(self.names)

    def __or__(self, more: "Sensitive | Iterable[str]") -> "Sensitive":
        if isinstance(more, Sensitive):
            return Sensitive(self.names | more.names, self.is_all or more.is_all)
        return Sensitive(self.names | {name.casefold() for name in more}, self.is_all)

    def value(self, name: str, value: Any) -> Any:
        """Return what may be shown of a column's value."""
        return MASK if name in self else value

    def row(self, names: Iterable[str], values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(self.value(name, value) for name, value in zip(names, values, strict=False))

    def key(self, spelled: str | None) -> str | None:
        """Return what may be shown of a key that is spelled as JSON."""
        if not spelled or not self:
            return spelled
        shown = {name: self.value(name, value) for name, value in json.loads(spelled).items()}
        return json.dumps(shown, ensure_ascii=False, separators=(",", ":"))
