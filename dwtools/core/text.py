"""Users' text where a terminal, a log's reader or a shell would otherwise act on it."""

import shlex
from collections.abc import Iterable

# In advice, an option that follows these words is for one run, and so is not to be written into the plan.
ONCE_WITH = "once with"


def printable(text: str, keep: str = "") -> str:
    """With escapes in place of line breaks and other control characters, but for those to `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def command_line(words: Iterable[str]) -> str:
    """One line to paste into a shell. A page or a mail would lose a control character, so that is spelled in $'...'."""

    def spelled(word: str) -> str:
        parts = (c if c.isprintable() and c not in "\\'" else "".join(f"\\{b:03o}" for b in c.encode()) for c in word)
        return shlex.quote(word) if word.isprintable() else f"$'{''.join(parts)}'"

    return " ".join(map(spelled, words))
