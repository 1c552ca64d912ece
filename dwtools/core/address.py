"""Where a database is, and which parts of that are secret."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, quote_plus

from sqlalchemy import URL

from dwtools.core.passwords import hide_passwords as hide_passwords

SECRET_OPTION = re.compile(r"pass|pwd|secret|token|credential|odbc_connect", re.IGNORECASE)


def holds_password(text: str) -> bool:
    return hide_passwords(text) != text or bool(re.match(r"[\w+]+://[^\s:/]*:.+@", text, re.DOTALL))


@dataclass(frozen=True)
class Address:
    """A database's URL, and the label that stands for it in every output."""

    label: str
    url: URL = field(repr=False)
    path: Path | None = None  # of a database that is a file

    @property
    def place(self) -> str:
        """Which database this is, whoever logs in to it."""
        if self.path:
            return str(self.path)
        url = self.url
        options = [f"{k}={v}" for k, v in sorted(url.query.items()) if k in ("host", "port", "dbname", "service")]
        options += re.findall(r"(?i)\b(?:server|database|dsn)=[^;]*", str(url.query.get("odbc_connect", "")))
        server = f"{url.host or ''}{f':{url.port}' if url.port else ''}"
        return "?".join([f"{url.get_backend_name()}://{server}/{url.database or ''}", *options])

    def scrub(self, text: str) -> str:
        """Return text without this address's secrets, however they are escaped, and without any other password."""
        secrets = [self.url.password or ""]
        for option, values in self.url.normalized_query.items():
            if SECRET_OPTION.search(option):
                secrets += values
        for secret in filter(None, secrets):
            for spelling in (secret, quote(secret, safe=""), quote_plus(secret), repr(secret)[1:-1]):
                text = text.replace(spelling, "***")
        return hide_passwords(text)
