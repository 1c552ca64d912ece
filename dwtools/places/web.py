"""HTTPS and HTTP, through fsspec and aiohttp. A reply counts only if it is a whole file from a host that was named."""

import base64
import math
import ssl
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlencode, urljoin, urlsplit

from sqlalchemy import URL

from dwtools.core.errors import ConfigError, DataError, EngineError, Error
from dwtools.places.server import AbsentError, BusyError, Info, Server, broken, denied

_OURS = (
    "bearer_token",
    "ca_file",
    "timeout",
    "read_only",
)  # any other option is sent with each request
_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING = (408, 429, 500, 502, 503, 504)


class WebServer(Server):
    has_folders = False
    can_rename = False
    has_stable_files = False

    def __init__(self, url: URL, named_hosts: Collection[str] = ()) -> None:
        super().__init__(url)
        self._named_hosts = {str(url.host).lower(), *named_hosts}

    def _check_options(self) -> None:
        has_secret = self.url.username or self.option("bearer_token")
        if has_secret and self.url.drivername == "http":
            raise ConfigError(f"{self.label} would get its login unencrypted. Use https.")

    def spell(self, path: str) -> str:
        return self.label + unquote(path.partition("?")[0])

    def _spelled(self, path: str) -> str:
        """Return the URL of a path, which is quoted already and may have a query."""
        sent = urlencode({name: value for name, value in self.url.query.items() if name not in _OURS}, doseq=True)
        if not sent:
            return self.label + path
        return f"{self.label}{path}{'&' if '?' in path else '?'}{sent}"

    def _connect(self) -> Any:
        import aiohttp
        from fsspec.implementations.http import HTTPFileSystem

        client = {
            "timeout": aiohttp.ClientTimeout(sock_connect=self.timeout, sock_read=self.timeout),
            "headers": {"Accept-Encoding": "identity"},
            "auto_decompress": False,
            "middlewares": (self._exchange,),
            "trust_env": True,  # for a proxy
        }
        trust = ssl.create_default_context(cafile=self.file_option("ca_file")) if self.option("ca_file") else True
        return HTTPFileSystem(encoded=True, client_kwargs=client, skip_instance_cache=True, ssl=trust)

    def _disconnect(self, file_system: Any) -> None:
        if file_system._session is not None:
            file_system.close_session(file_system.loop, file_system._session)

    async def _exchange(self, request: Any, send: Any) -> Any:
        """Send one request, which may follow a redirect, and check its reply."""
        from yarl import URL as WebURL

        url = request.url
        if url.raw_host not in self._named_hosts and url.host not in self._named_hosts:
            raise ConfigError(
                f"{self.label} redirects to {url.host}, which you have not named. If you trust it, add "
                f"https://{url.host} to params/connections.yml."
            )
        if self.url.drivername == "https" and url.scheme != "https":
            raise EngineError(f"{self.label} redirects to an address that is not encrypted. Tell its owner.")
        if url.origin() == WebURL(self.label).origin() and (login := self._authorization()):
            request.headers["Authorization"] = login
        reply = await send(request)
        try:
            _check_reply(request.method, reply, self.label + url.path)
        except BaseException:
            reply.close()
            raise
        return reply

    def _authorization(self) -> str | None:
        if token := self.option("bearer_token"):
            return f"Bearer {token.strip()}"
        if self.url.username:
            return "Basic " + base64.b64encode(f"{self.url.username}:{self.url.password or ''}".encode()).decode()
        return None

    def _explain(self, error: Exception, subject: str) -> Error:
        if isinstance(error, ssl.CertificateError):
            return ConfigError(
                f"The certificate of {self.label} is not trusted, or is another host's. If your organisation signed "
                "it, name the server in params/connections.yml, with ?ca_file= and the path of that certificate."
            )
        return broken(subject, error)

    def _info(self, file_system: Any, path: str) -> Info:
        try:
            found = file_system.info(self._spelled(path))
        except FileNotFoundError as error:  # which fsspec makes of every failure
            raise error.__cause__ or error from None
        size = self._fetch(file_system, path).stat().st_size if found["size"] is None else found["size"]
        changed = _instant(found.get("Last-Modified", ""))
        return Info(size, math.inf if changed is None else changed)

    def _list(self, file_system: Any, path: str) -> dict[str, Info | None]:
        """Return the files and folders that an index page links to."""
        folder = path.rstrip("/") + "/"
        page = _Links()
        page.feed(file_system.cat_file(self._spelled(folder)).decode(errors="replace"))
        own = urlsplit(self.label + folder)
        names: dict[str, Info | None] = {}
        for link in page.resolved(own.geturl()):
            parent, _, name = link.path.rstrip("/").rpartition("/")
            if name and link.hostname == own.hostname and unquote(f"{parent}/") == unquote(folder):
                names[unquote(name)] = Info(0, 0, is_folder=True) if link.path.endswith("/") else None
        if page.has_form and not names:
            raise EngineError(f"{self.spell(folder)} is a form, such as a login page, and no list of files.")
        return names

    def _upload(self, file_system: Any, local: Path, path: str) -> None:
        length = {"Content-Length": str(local.stat().st_size)}  # by which the server can tell a cut upload
        file_system.put_file(str(local), self._spelled(path), method="put", headers=length, allow_redirects=False)


class _Links(HTMLParser):
    """The links of a page. fsspec's own search for them misses a name with an apostrophe in it."""

    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []
        self.has_form = False

    def resolved(self, base: str) -> Iterator[SplitResult]:
        for link in self.links:
            with suppress(ValueError):  # it is no URL
                yield urlsplit(urljoin(base, link.strip()))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.has_form = self.has_form or tag == "form"
        self.links += [value for name, value in attrs if tag == "a" and name == "href" and value]


def quoted(path: str, is_url: bool) -> str:
    """Return a path as a request has it. One from a URL keeps its query, and what it has quoted."""
    return quote(path, safe="/*%?&=+:@!$,;'()" if is_url else "/*")


def _check_reply(method: str, reply: Any, subject: str) -> None:
    """Refuse a reply that is not the whole of what was asked for, or that could be cut without a sign."""
    status = reply.status
    if status in _REDIRECTS and "Location" in reply.headers and method != "PUT":
        return
    if status in (404, 410):
        raise AbsentError
    if status in (401, 403):
        raise denied(subject)
    if status in _PASSING:
        busy = BusyError(f"{subject} answered with status {status}. Run again later.")
        busy.seconds = _seconds_asked(reply.headers.get("Retry-After", ""))
        raise busy
    if status not in ((200, 201, 204) if method == "PUT" else (200,)):
        raise EngineError(f"{subject} answered {method} with status {status}. Check its URL.")
    if method != "GET":
        return
    if "Content-Length" not in reply.headers and "chunked" not in reply.headers.get("Transfer-Encoding", "").lower():
        raise DataError(
            f"{subject} is sent without its length, so a cut transfer could not be told from a whole one. Ask its "
            "owner to send Content-Length."
        )
    if reply.headers.get("Content-Encoding", "identity") != "identity" and not subject.lower().endswith(".gz"):
        raise DataError(f"{subject} is sent compressed, though its name does not show it. Download it first.")


def _seconds_asked(retry_after: str) -> float:
    if retry_after.strip().isdecimal():
        return float(retry_after)
    until = _instant(retry_after)
    return 0.0 if until is None else max(until - time.time(), 0.0)


def _instant(header: str) -> float | None:
    with suppress(ValueError):
        return parsedate_to_datetime(header).timestamp()
    return None
