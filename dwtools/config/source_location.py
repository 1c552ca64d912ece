"""Where in a YAML file an error's cause is written."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from dwtools.config.project import shown
from dwtools.config.scalars import names_in
from dwtools.config.yaml_file import Keys, parsed
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, Error
from dwtools.core.passwords import hide_url_passwords

Raised = TypeVar("Raised", bound=Error)
Cite = Callable[[Error], Error]  # rewords an error in place, and does no more when it gets the error again
_citing: ContextVar[Cite] = ContextVar("citing", default=lambda error: error)


@dataclass(frozen=True)
class SourceLocation:
    """A part of a file, which prints as its file and line. Without a file it prints as its `name`."""

    file: Path | None
    name: str = ""
    about: str = ""
    keys: Keys = ()
    replaced: frozenset[str] = frozenset()  # its names whose values came from elsewhere

    def at(self, *keys: str | int, about: str | None = None) -> "SourceLocation":
        about = self.about if about is None else about
        if not keys:
            return replace(self, about=about)
        return SourceLocation(None if keys[0] in self.replaced else self.file, self.name, about, (*self.keys, *keys))

    def __str__(self) -> str:
        lines = self._find()[0]
        place = f"{shown(self.file)}, line {lines[-1]}" if self.file and lines else self.name
        return ", ".join(filter(None, [place, self.about]))

    def narrowed(self, error: Error) -> "SourceLocation":
        """Return the part of it that an error is about, by the error's `options` and `value`. It may be itself."""
        location = self
        for option in error.options:
            if isinstance(option, int) or option in location.replaced:
                location = location.at(option)
            else:
                location = location._seek(option, in_values=False)
        return location if error.value is None else location._seek(error.value, in_values=True)

    def cite(self, error: Raised) -> Raised:
        """Start an error's message with the part of this that it is about, unless it cites a line already."""
        is_cited_here = bool(self.name) and (error.place == self.name or error.place.startswith(f"{self.name}, "))
        location = self.narrowed(error)
        if error.cites_line or is_cited_here or not str(location):
            return error.reword(hide_passwords(str(error)))
        error.place = str(location)
        error.cites_line = location.has_line
        return error.reword(hide_passwords(f"{location}: {error}"))

    def error(self, message: str) -> ConfigError:
        """Return an error about just this part."""
        return self.cite(ConfigError(message))

    @property
    def has_line(self) -> bool:
        return bool(self._find()[0])

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Within the block, start the message of any `ConfigError` with this location."""
        with citing(lambda error: self.cite(error) if isinstance(error, ConfigError) else error):
            yield

    def _find(self) -> tuple[list[int], Any]:
        """Return the lines on the way to it, as far as that is written, and its value."""
        if not self.file:
            return [], {}
        try:
            content, lines = parsed(self.file)
        except ConfigError:  # it has been changed since it was read
            return [], None
        value: Any = content
        keys: Keys = ()
        found = [lines[keys]]
        for key in self.keys:
            names = [name for name, _ in _parts(value) if str(name).casefold() == str(key).casefold()]
            if not names:
                return found, None
            name = key if key in names else names[0]
            keys = (*keys, name)
            found.append(lines[keys])
            value = value[name]
        return found, value

    def _seek(self, word: str, in_values: bool) -> "SourceLocation":
        """Return the shallowest part that has this name or, with `in_values`, holds it. Return itself if none does."""
        waiting: list[tuple[Keys, Any]] = [((), self._find()[1])]
        for keys, value in waiting:
            texts = names_in(value) if in_values and isinstance(value, str | int | float) else []
            words = [*keys[-1:], *texts, *(part for text in texts for part in _tails(str(text)))]
            if keys and word.casefold() in (hide_url_passwords(str(each)).casefold() for each in words):
                return self.at(*keys)
            waiting += [((*keys, name), part) for name, part in _parts(value)]
        return self


def _tails(text: str) -> list[str]:
    """Return the parts of a text that a message may name, such as the table of connection:table or a path's file."""
    return [text[found.end() :] for found in re.finditer(r"[:./\\]", text)] + text.split(":")[:1]


def _parts(value: Any) -> list[tuple[Any, Any]]:
    """Return the values inside a mapping or a list, each with its name or position."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list):
        return list(enumerate(value))
    return []


@contextmanager
def citing(cite: Cite) -> Iterator[None]:
    """Have `cite` reword any error that leaves the block, or is `cited` within it."""
    token = _citing.set(cite)
    try:
        yield
    except Error as error:
        cite(error)
        raise
    finally:
        _citing.reset(token)


def cited(error: Error) -> Error:
    """Return the error, with the line of the plan that asked for the work in hand, if that is the cause."""
    return _citing.get()(error)
