"""Finding passwords in text by how they are spelled."""

import re

_QUOTED = r"""(?:'(?:\\.|[^'\n])*'|"(?:\\.|[^"\n])*")"""
_VARIABLE = r"\$\{\w+\}@"  # it is no secret
# In each pattern, the first group is what stands before a password, which is the rest of the match.
_IN_URLS = [
    # A path may have merged the URL's slashes. What cannot be a port may hold spaces as well.
    rf"""(:/{{1,2}}[^\s:/\[]*:)(?!\d+\b|{_VARIABLE})[^\n@]*(?:@[^\n@"']*)*(?=@)""",
    rf"(:/+[^\s:/]*:)(?!{_VARIABLE})\S+(?=@)",
]
_ELSEWHERE = [
    # As an option of a connection string or a call. ODBC doubles a closing brace.
    rf"(\b\w*(?:password|passwd|pwd)(?:=|%3D))(?:\{{(?:\}}\}}|[^}}\n])*\}}|{_QUOTED}|[^\s;&]+)",
    r"([?&;]\w*(?:token|secret)=)[^\s;&]+",
    # In a signed link, with all that follows it.
    r"""(https?://\S*?[?&](?:[\w-]*(?:sig|signature|key|credential|auth)|code)=)(?!\$\{)[^\s"']+""",
    # As quoted text in code or in a printed mapping.
    rf"""(\b\w*(?:password|passwd|pwd)(?:["']\]? *[=:]| +=) *){_QUOTED}""",
    rf"(\.login\([^,()\n]+, *){_QUOTED}",
]


def hide_url_passwords(text: str) -> str:
    """Return `text` without the password of any URL in it."""
    for pattern in _IN_URLS:
        text = re.sub(pattern, r"\1***", text)
    return text


def hide_passwords(text: str) -> str:
    """Return `text` without anything that is spelled as a password."""
    text = hide_url_passwords(text)
    for pattern in _ELSEWHERE:
        text = re.sub(pattern, r"\1***", text, flags=re.IGNORECASE)
    return text


def hide_queries(text: str) -> str:
    """Return `text` without passwords, and without the query of any URL, in which an API's key may have any name."""
    return re.sub(r"""(/[^\s?]*\?)[^\s'")]+""", r"\1***", hide_passwords(text))
