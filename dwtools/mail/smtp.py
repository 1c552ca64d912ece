"""Handing a message to the mail server, over verified TLS or not at all."""

import gzip
import io
import os
import smtplib
import ssl
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from email import policy
from email.message import EmailMessage
from email.utils import format_datetime, make_msgid, parseaddr
from pathlib import Path

from dwtools.config.project import in_project, project_root
from dwtools.config.source_location import SourceLocation
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError
from dwtools.core.text import printable
from dwtools.display import size
from dwtools.mail.settings import Settings, environment, settings_file

IMPLICIT_TLS_PORT = 465
SECONDS = 30  # to wait for each answer
PLAIN_BYTES = 1_000_000  # a larger file is compressed
ROOM_BYTES = 7_000_000  # for all attachments: under 10 MB once encoded, which servers commonly take
_TOO_BIG = 552


@dataclass(frozen=True)
class Message:
    subject: str
    text: str
    files: tuple[Path, ...] = ()


class SmtpClient:
    """Sends messages, and keeps in `problems` what went wrong."""

    def __init__(self, settings: Settings, now: datetime) -> None:
        self.settings = settings
        self.now = now
        self.problems: list[str] = []

    def send(self, list_name: str, message: Message) -> bool:
        """Send a message to one list, and return whether the server took it for anyone there."""
        if not self.settings.lists[list_name]:
            return False
        try:
            try:
                refused = self._deliver(list_name, message, ROOM_BYTES)
            except smtplib.SMTPResponseException as error:
                if error.smtp_code != _TOO_BIG or not message.files:
                    raise
                refused = self._deliver(list_name, message, room=0)
        except (OSError, ConfigError) as error:
            self.problems.append(f"Mail to the {list_name} list was not sent. {self._explain(list_name, error)}")
            return False
        if refused:
            self.problems.append(
                f"Mail to the {list_name} list did not reach everyone. {self._refusal(list_name, refused)}"
            )
        return True

    def _deliver(self, list_name: str, message: Message, room: int) -> dict[str, tuple[int, bytes]]:
        """Send a message with up to `room` bytes of attachments, and return the recipients that the server refused."""
        settings = self.settings
        to = self.settings.lists[list_name]
        email = self._compose(to, message, room)
        context = self._tls_context()
        password = self._password()
        if settings.port == IMPLICIT_TLS_PORT:
            server: smtplib.SMTP = smtplib.SMTP_SSL(settings.server, settings.port, timeout=SECONDS, context=context)
        else:
            server = smtplib.SMTP(settings.server, settings.port, timeout=SECONDS)
        with closing(server):
            if settings.port != IMPLICIT_TLS_PORT:
                server.ehlo_or_helo_if_needed()
                if not server.has_extn("starttls"):
                    raise ConfigError(
                        _about_setting(
                            "server", f"{self._place} offers no STARTTLS. Use a port with TLS, such as 587 or 465."
                        )
                    )
                server.starttls(context=context)
            if settings.user:
                server.login(settings.user, password)
            refused = server.send_message(email, parseaddr(settings.sender)[1], to)
            with suppress(OSError):  # the message has been taken
                server.quit()
        return refused

    def _tls_context(self) -> ssl.SSLContext:
        file = self.settings.ca_file and in_project(self.settings.ca_file)
        try:
            return ssl.create_default_context(cafile=file or None)
        except OSError:
            raise ConfigError(
                _about_setting("ca_file", f"{file} cannot be read as PEM certificates. Check its path.")
            ) from None

    def _password(self) -> str:
        if not (variable := self.settings.password_variable):
            return ""
        if not (password := os.environ.get(variable)):
            raise ConfigError(
                _about_setting("password", f"It is ${{{variable}}}, but that environment variable is not set. Set it.")
            )
        if not f"{self.settings.user}{password}".isascii():
            raise ConfigError(
                _about_setting("user", f"The user and ${{{variable}}} can hold only ASCII. Use another login.")
            )
        return password

    def _compose(self, to: tuple[str, ...], message: Message, room: int) -> EmailMessage:
        email = EmailMessage(policy.SMTP.clone(cte_type="7bit"))
        email["Subject"] = _subject_line(message.subject)
        email["From"] = self.settings.sender
        email["To"] = ", ".join(to)
        email["Date"] = format_datetime(self.now)
        email["Auto-Submitted"] = "auto-generated"
        _, sender = parseaddr(self.settings.sender)
        email["Message-ID"] = make_msgid(domain=sender.rpartition("@")[2])
        attached, notes = _attachments(message.files, room)
        body = _safe_text("\n".join([message.text, *notes]))
        email.set_content(printable(body, keep="\n"))
        for name, content in attached.items():
            kind = {".html": "text/html", ".gz": "application/gzip"}.get(Path(name).suffix, "text/plain")
            params = {"charset": "utf-8"} if kind.startswith("text") else {}
            email.add_attachment(content, *kind.split("/"), filename=name, params=params)
        return email

    @property
    def _place(self) -> str:
        return f"{self.settings.server}:{self.settings.port}"

    def _explain(self, list_name: str, error: Exception) -> str:
        if isinstance(error, ConfigError):
            return str(error)
        if isinstance(error, ssl.SSLCertVerificationError):
            return _about_setting(
                "ca_file" if self.settings.ca_file else "server",
                f"The certificate of {self._place} is not trusted: {error.verify_message.rstrip('.')}. "
                "Check the server's name, and give ca_file if its authority is a private one.",
            )
        if isinstance(error, smtplib.SMTPAuthenticationError):  # its answer may quote the login, in any encoding
            return _about_setting(
                "user",
                f"{self._place} refused the login of {self.settings.user} ({error.smtp_code}). "
                f"Check the user, and the password in {self.settings.password_variable}.",
            )
        if isinstance(error, smtplib.SMTPRecipientsRefused):
            return self._refusal(list_name, error.recipients)
        if isinstance(error, smtplib.SMTPResponseException):
            found = f"answered {error.smtp_code} {self._quote(error.smtp_error)}"
        else:
            found = f"failed: {self._quote(str(error) or type(error).__name__)}"
        return _about_setting("server", f"{self._place} {found}. Check the settings with: dwtools mail --test")

    def _refusal(self, list_name: str, refused: dict[str, tuple[int, bytes]]) -> str:
        named = ", ".join(f"{address} ({code} {self._quote(why)})" for address, (code, why) in refused.items())
        return _about_setting(list_name, f"{self._place} refused {named}. Check the list.")

    def _quote(self, answer: str | bytes) -> str:
        """Return the start of a server's answer, without the password or any control character."""
        text = answer.decode(errors="replace") if isinstance(answer, bytes) else answer
        if password := os.environ.get(self.settings.password_variable or ""):
            text = text.replace(password, "***")
        return "".join(c if c.isprintable() else " " for c in text)[:200].rstrip(". ")


def _about_setting(setting: str, text: str) -> str:
    """Return a text that starts with the line of one setting."""
    return f"{SourceLocation(settings_file(), 'The settings').at(setting)}: {text}"


def _subject_line(subject: str) -> str:
    """Return the subject on one line of up to 200 characters, after the project's name."""
    project = " ".join(filter(None, [project_root().name, environment()]))
    words = _safe_text(f"[{project}] {subject}").split()
    line = printable(" ".join(words))
    line = line.replace("=?", "= ?")  # the library would decode an encoded word, line breaks and all
    return line if len(line) <= 200 else line[:197] + "..."


def _safe_text(text: str) -> str:
    """Return a text without passwords, and without characters that UTF-8 cannot encode."""
    return hide_passwords(text).encode(errors="replace").decode()


def _attachments(files: tuple[Path, ...], room: int) -> tuple[dict[str, bytes], list[str]]:
    """Return the attachments by name, and a line on each file that is compressed or left out."""
    attached = {}
    notes = []
    for file in files:
        try:
            length = file.stat().st_size
            content = file.read_bytes() if length <= PLAIN_BYTES else _compressed(file, room)
        except OSError as error:
            notes.append(f"{file.name} is left out, since it cannot be read: {error.strerror}.")
            continue
        if len(content) > room:
            notes.append(f"{file.name} ({size(length)}) is too big to mail. It is in {file.parent}.")
            continue
        room -= len(content)
        if length <= PLAIN_BYTES:
            attached[file.name] = content
        else:
            attached[f"{file.name}.gz"] = content
            notes.append(f"{file.name} ({size(length)}) is attached compressed.")
    return attached, notes


def _compressed(file: Path, room: int) -> bytes:
    """Return a file as gzip. It is cut short once that is larger than `room`."""
    packed = io.BytesIO()
    with file.open("rb") as plain, gzip.GzipFile(file.name, "wb", 6, packed) as packer:
        while packed.tell() <= room and (chunk := plain.read(1 << 20)):
            packer.write(chunk)
    return packed.getvalue()
