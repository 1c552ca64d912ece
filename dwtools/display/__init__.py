"""The one display layer: plain data in, escaped HTML out. No page needs JavaScript or a network."""

import os
import re
from abc import ABC, abstractmethod
from decimal import Decimal
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from dwtools.core import journal
from dwtools.core.errors import DataError
from dwtools.core.files import replacing
from dwtools.core.names import plural
from dwtools.core.progress import in_unattended_notebook

if TYPE_CHECKING:
    from jinja2 import Environment

_CELL_CHARACTERS = 80


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"count": "{:,}".format, "plural": plural, "shorten": _shorten, "duration": duration}
    environment.filters |= {"contrast": _contrast, "share": _share, "size": size}
    environment.globals["style"] = (files(__name__) / "templates" / "style.css").read_text(encoding="utf-8")
    return environment


def render(template: str, **data: Any) -> str:
    """Return a fragment of HTML for a notebook, with its own style."""
    return _templates().get_template("fragment.html").render(body=f"{template}.html", **data)


def write_page(path: str | os.PathLike[str], title: str, template: str, **data: Any) -> Path:
    """Write a whole page. Whoever has it open sees the old one or the new one, never half of each."""
    html = _templates().get_template("page.html").render(title=title, body=f"{template}.html", **data)
    with replacing(Path(path)) as draft:
        draft.write_text(html, encoding="utf-8")
    return Path(path)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(count: int) -> str:
    power = min(max(len(str(count)) - 1, 0) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else plural(count, "byte")


def spell(value: object) -> str:
    """Return a value for people to read. A decimal has no exponent, and no needless zeros past the cents."""
    if isinstance(value, Decimal):
        return re.sub(r"(\.\d\d\d*?)0*$", r"\1", format(value, "f"))
    return str(value)


def _share(part: float, whole: float) -> str:
    share = part / whole if whole else 0
    if 0 < share < 0.005:
        return "<1%"
    if 0.995 <= share < 1:
        return ">99%"
    return f"{share:.0%}"


def _shorten(value: object, limit: int = _CELL_CHARACTERS) -> str:
    text = spell(value)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _contrast(old: object, new: object) -> list[str | None]:
    """Return two values as text, shortened around the place where they first differ."""
    texts = ["" if value is None else spell(value) for value in (old, new)]
    start = 0
    if max(map(len, texts)) > _CELL_CHARACTERS:
        alike = next((i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
        start = max(alike - _CELL_CHARACTERS // 4, 0)
    if start:
        texts = ["…" + text[start:] for text in texts]
    shortened = map(_shorten, texts)
    return [None if value is None else text for value, text in zip((old, new), shortened, strict=True)]


class Result(ABC):
    """What every result offers. A result is frozen, and showing it never queries a database."""

    template: ClassVar[str]

    @property
    @abstractmethod
    def ok(self) -> bool:
        """False when the data needs attention."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data, fit for JSON."""

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return f"<{' '.join(str(self).split())}>"

    @property
    def undone(self) -> tuple[str, ...]:
        """What could not be done at all, and is in no ledger. It fails a run, as a table that did not load does."""
        return ()

    def check(self) -> None:
        """Raise an error unless `ok`, so that a script, or a notebook under plain papermill, does not end green.

        Under `dwtools run` it goes into the run's verdict instead, and later cells still run.
        """
        if not self.ok and journal.run_id() is None:
            raise DataError(str(self))
        journal.write("check", ok=self.ok, kind=self.template, text=str(self), undone=self.undone, told=self._is_told)

    @property
    def _is_told(self) -> bool:
        """Whether a ledger's entry says all that `ok` does."""
        return False

    def to_html(self, path: str | os.PathLike[str], *, values: bool | None = None) -> Path:
        """Write the result as one page. In an unattended notebook, it holds cell values only if `values` says so."""
        return write_page(path, str(self), self.template, result=self, show_values=_shows(values))

    def show(self, *, values: bool | None = None) -> None:
        """Display the result in a notebook, with or without cell values."""
        from IPython.display import display

        display({"text/html": self._repr_html_(values), "text/plain": repr(self)}, raw=True)

    def _repr_html_(self, values: bool | None = None) -> str:
        return render(self.template, result=self, show_values=_shows(values))


def _shows(values: bool | None) -> bool:
    return not in_unattended_notebook() if values is None else values
