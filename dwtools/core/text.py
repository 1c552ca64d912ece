"""Users' text where a terminal, a log's reader or a shell would otherwise act on it."""

import shlex
from collections.abc import Iterable

# In advice, an option that follows these words is for one run, and so is not to be written into the plan.
ONCE_WITH = "once with"


def printable(text: str, keep: str = "") -> str:
    """Return text with escapes in place of line breaks and other control characters, but for those to `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def command_line(words: Iterable[str]) -> str:
    """Return one line to paste into a shell."""
    return " ".join(map(_shell_word, words))


def _shell_word(word: str) -> str:
    """Return a word quoted for a shell. A page or a mail would lose a control character, so that goes in $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (c if c.isprintable() and c not in "\\'" else _octal(c) for c in word)
    return f"$'{''.join(escaped)}'"


def _octal(character: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in character.encode())
