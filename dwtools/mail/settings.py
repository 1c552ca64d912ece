"""What params/mail.yml says."""

import re
from datetime import UTC, date, datetime, time, timedelta
from email.utils import parseaddr
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from dwtools.config import connections
from dwtools.config.options import Names, Options, to_span
from dwtools.config.project import is_there, project_root
from dwtools.config.source_location import SourceLocation
from dwtools.config.yaml_file import read_yaml
from dwtools.core.errors import ConfigError

_ADDRESS = re.compile(r"[\w.!#$%&'*+/=^`{|}~-]+@[\w.-]+")
_EXAMPLE = """server: smtp.example.org
sender: etl@example.org
user: etl
password: ${SMTP_PASSWORD}
completion: you@example.org"""
_DAY = timedelta(days=1)


class Deadline(NamedTuple):
    at: time
    zone: ZoneInfo

    def on(self, day: date) -> datetime:
        return datetime.combine(day, self.at, self.zone).astimezone(UTC)

    def last(self, now: datetime) -> datetime:
        """Return the latest deadline that has passed."""
        today = now.astimezone(self.zone).date()
        return self.on(today) if self.on(today) <= now else self.on(today - _DAY)

    def next(self, now: datetime) -> datetime:
        last_day = self.last(now).astimezone(self.zone).date()
        return self.on(last_day + _DAY)

    def __str__(self) -> str:
        return f"{self.at:%H:%M} {self.zone.key}"


def time_of_day(text: str) -> time:
    return datetime.strptime(text, "%H:%M").time()


def _deadline(value: Any) -> Deadline:
    try:
        at, zone = str(value).split()
        return Deadline(time_of_day(at), ZoneInfo(zone))
    except (ValueError, LookupError, OSError):
        raise ValueError("it should be a time of day and a time zone, such as 07:00 Europe/London") from None


def _window(value: Any) -> timedelta:
    span = to_span(value)
    if not isinstance(span, timedelta) or not timedelta(0) < span <= timedelta(hours=23):
        raise ValueError("it should be a duration of up to 23 hours, such as '16 hours'")
    return span


def _addresses(found: tuple[str, ...]) -> tuple[str, ...]:
    if not all(map(_ADDRESS.fullmatch, found)):
        raise ValueError("it should be an address, or a list such as [ann@example.org, raj@example.org]")
    return tuple(dict.fromkeys(found))


def _sender(text: str) -> str:
    if not text.isprintable() or not _ADDRESS.fullmatch(parseaddr(text)[1]):
        raise ValueError("it should be an address, such as etl@example.org or Warehouse <etl@example.org>")
    return text


def _variable(text: str) -> str:
    if not (found := re.fullmatch(r"\$\{(\w+)\}", text)):
        raise ValueError("it should name an environment variable, as in ${SMTP_PASSWORD}")
    return found[1]


Addresses = Annotated[Names, AfterValidator(_addresses)]


class Settings(Options):
    server: str = Field(pattern=r"^([\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:]*)$")
    port: int = Field(587, ge=1, le=65535)
    sender: Annotated[str, AfterValidator(_sender)]
    user: str | None = None
    password_variable: Annotated[str, AfterValidator(_variable)] | None = Field(None, alias="password")
    ca_file: str | None = None
    completion: Addresses = ()
    errors: Addresses = ()
    escalation: Addresses = ()
    escalate_after: int = Field(3, ge=1)
    deadline: Annotated[Deadline | None, PlainValidator(_deadline)] = None
    window: Annotated[timedelta, PlainValidator(_window)] = timedelta(hours=12)
    notebooks: Names = Field(("nightly",), min_length=1)
    plans: Names = ()

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if (self.user is None) != (self.password_variable is None):
            raise ConfigError("user= and password= go together. Give both, or neither.", option=("user", "password"))
        if not any(self.lists.values()):
            raise ConfigError("it names nobody to write to. Add a completion, errors or escalation list.")
        if self.deadline and not self.escalation:
            raise ConfigError(
                "deadline= is set, but nobody would hear of a missed deadline. Add an escalation list.",
                option="deadline",
            )
        return self

    @property
    def lists(self) -> dict[str, tuple[str, ...]]:
        return {"completion": self.completion, "errors": self.errors, "escalation": self.escalation}


def environment() -> str | None:
    """Return the environment's name, or None for the default one."""
    if (name := connections.environment()) == connections.DEFAULT_ENVIRONMENT:
        return None
    if not re.fullmatch(r"[\w-]+", name):
        raise ConfigError("DWTOOLS_ENV should be a plain name, such as test. Change it.")
    return name


def file_name(stem: str, suffix: str) -> str:
    """Return a file's name, such as mail.yml, or mail.test.yml where DWTOOLS_ENV is test."""
    return ".".join(filter(None, [stem, environment(), suffix]))


def settings_file() -> Path:
    """Return the environment's own file. There is no fallback, so that a test cannot mail production's lists."""
    return project_root() / "params" / file_name("mail", "yml")


def read_settings() -> Settings | None:
    file = settings_file()
    return Settings.check(SourceLocation(file), read_yaml(file)) if is_there(file) else None


def required_settings() -> Settings:
    if settings := read_settings():
        return settings
    raise ConfigError(f"There is no {settings_file()}, so no mail is sent. Write one like this:\n{_EXAMPLE}")
