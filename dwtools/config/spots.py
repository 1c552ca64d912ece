"""Where in a YAML file an error's cause is written."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dwtools.config.project import shown
from dwtools.config.reading import Keys, parsed
from dwtools.config.spelling import names_in
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, Error
from dwtools.core.passwords import hide_url_passwords

_CITED = re.compile(r"(?i)[^\n]*?\.ya?ml, line \d+[:,] ")
_citing: ContextVar[Callable[[Error], str]] = ContextVar("citing", default=str)


@dataclass(frozen=True)
class Spot:
    """A part of a file, which prints as its file and line. Without a file it prints as its `name`."""

    file: Path | None
    name: str = ""
    about: str = ""
    keys: Keys = ()
    replaced: frozenset[str] = frozenset()  # its names whose values came from elsewhere

    def at(self, *keys: str | int, about: str | None = None) -> "Spot":
        about = self.about if about is None else about
        if not keys:
            return replace(self, about=about)
        return Spot(None if keys[0] in self.replaced else self.file, self.name, about, (*self.keys, *keys))

    def __str__(self) -> str:
        lines = self._find()[0]
        place = f"{shown(self.file)}, line {lines[-1]}" if self.file and lines else self.name
        return ", ".join(filter(None, [place, self.about]))

    def narrowed(self, message: str) -> "Spot":
        """The part of it that a message is about. Ours name an option as `key=`, and quote what it holds."""
        said = re.split("Did you mean|Choose from", message)[0]
        spot = self
        for name in re.findall(r"(\w+)=", said):
            if name in spot.replaced:
                return spot.at(name)
            spot = spot._seek(name, in_values=False)
        if screen := re.search(r"Screen (\d+)\b", said):
            suite = self._seek("screens", in_values=False)._seek("suite", in_values=False)
            return suite.at(int(screen[1]) - 1).narrowed(said[screen.end() :])
        for quoted in re.findall(r"(?<!\w)'([^']+)'", said):
            if (found := spot._seek(quoted, in_values=True)) is not spot:
                return found
        return spot

    def cite(self, message: str) -> str:
        """A message that cites a line already is about that one."""
        is_cited = _CITED.match(message) or (self.name and message.startswith((f"{self.name}, ", f"{self.name}: ")))
        place = "" if is_cited else str(self.narrowed(message))
        return hide_passwords(f"{place}: {message}" if place else message)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Within the block, a `ConfigError` is about this."""
        with citing(lambda error: self.cite(str(error)) if isinstance(error, ConfigError) else str(error)):
            yield

    def _find(self) -> tuple[list[int], Any]:
        """The lines on the way to it, as far as that is written, and its value."""
        try:
            content, lines = parsed(self.file) if self.file else ({}, {})
        except ConfigError:  # it has been changed since it was read
            return [], None
        value: Any = content
        way: list[Keys] = [()] if lines else []
        for key in self.keys if lines else ():
            own = [name for name, _ in _parts(value) if str(name).casefold() == str(key).casefold()]
            if not own:
                return [lines[keys] for keys in way], None
            way.append((*way[-1], key if key in own else own[0]))
            value = value[way[-1][-1]]
        return [lines[keys] for keys in way], value

    def _seek(self, word: str, in_values: bool) -> "Spot":
        """The shallowest part that has this name or, with `in_values`, holds it. Itself if there is none."""
        waiting: list[tuple[Keys, Any]] = [((), self._find()[1])]
        for keys, value in waiting:
            texts = names_in(value) if in_values and isinstance(value, str | int | float) else []
            words = [*keys[-1:], *texts, *(part for text in texts for part in _tails(str(text)))]
            if keys and word.casefold() in (hide_url_passwords(str(each)).casefold() for each in words):
                return self.at(*keys)
            waiting += [((*keys, name), part) for name, part in _parts(value)]
        return self


def _tails(text: str) -> list[str]:
    """A message may name just the table of connection:table, or just the file of a path."""
    return [text[found.end() :] for found in re.finditer(r"[:./\\]", text)] + text.split(":")[:1]


def _parts(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ())


@contextmanager
def citing(cite: Callable[[Error], str]) -> Iterator[None]:
    """An error that leaves the block, or is `cited` within it, says what `cite` makes of it."""
    token = _citing.set(cite)
    try:
        yield
    except Error as error:
        error.args = (cite(error),)
        raise
    finally:
        _citing.reset(token)


def cited(error: Error) -> str:
    """Its message, with the line of the plan that asked for the work in hand, if that is the cause."""
    return _citing.get()(error)
