"""A connector's settings, and those of them that lose information.

Events do not show what was left out of them, such as a TRUNCATE. Only the settings can tell that nothing was.
"""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from dwtools.config.project import in_project
from dwtools.core.errors import ConfigError

# Debezium's names for its connectors, as an event gives them in `source.connector`.
POSTGRESQL = "postgresql"
MYSQL = "mysql"
BINLOG = (MYSQL, "mariadb")
ORACLE = "oracle"
SQLSERVER = "sqlserver"
RELATIONAL = (POSTGRESQL, *BINLOG, ORACLE, SQLSERVER, "db2")


class Rule(NamedTuple):
    name: str
    wanted: str
    accepted: str  # a pattern for every value that loses nothing
    default: str  # Debezium's own
    loss: str
    connectors: tuple[str, ...] = ()  # all, if there are none


_JSON = "org.apache.kafka.connect.json.JsonConverter"
_PLACEHOLDER = "__debezium_unavailable_value"
_ADAPTIVE = "adaptive|adaptive_time_microseconds|isostring"
_SKIPPED = "an event that cannot be read is skipped"
_FLOATS = "decimals are rounded"
_INTERVALS = "an interval's months and days are guessed"

RULES = (
    # Kafka Connect passes over a connector's value.converter.* unless the connector also names the converter.
    Rule("value.converter", _JSON, ".*JsonConverter", "", "the converter's settings are not applied"),
    Rule("value.converter.schemas.enable", "true", "true", "true", "a date cannot be told from a number"),
    Rule("value.converter.replace.null.with.default", "false", "false", "true", "NULL becomes the column's default"),
    Rule("skipped.operations", "none", "none", "t", "a TRUNCATE, or another change, makes no event"),
    Rule("column.propagate.source.type", ".*", ".+", "", "events do not say what type a column has", RELATIONAL),
    Rule("event.converting.failure.handling.mode", "fail", "fail", "warn", "a value that cannot be sent becomes NULL"),
    Rule("event.processing.failure.handling.mode", "fail", "fail", "fail", _SKIPPED),
    Rule("errors.tolerance", "none", "none", "none", _SKIPPED),
    Rule("unavailable.value.placeholder", _PLACEHOLDER, _PLACEHOLDER, _PLACEHOLDER, "it would be taken for a value"),
    Rule("binary.handling.mode", "bytes", "bytes", "bytes", "bytes cannot be told from text"),
    Rule("decimal.handling.mode", "string", "string", "precise", "NaN becomes NULL, or " + _FLOATS, (POSTGRESQL,)),
    Rule("decimal.handling.mode", "precise", "precise|string", "precise", _FLOATS, RELATIONAL[1:]),
    Rule("time.precision.mode", "adaptive", _ADAPTIVE, "adaptive", "times are cut, or overflow", (POSTGRESQL, "db2")),
    Rule("time.precision.mode", "adaptive_time_microseconds", _ADAPTIVE, "adaptive", "times are cut", BINLOG),
    # These two count nanoseconds in 64 bits, which end in the year 2262.
    Rule(
        "time.precision.mode", "isostring", "isostring", "adaptive", "times are cut, or overflow", (SQLSERVER, ORACLE)
    ),
    Rule("interval.handling.mode", "string", "string", "numeric", _INTERVALS, (POSTGRESQL, ORACLE)),
    Rule("include.unknown.datatypes", "true", "true", "false", "columns of other types are left out", (POSTGRESQL,)),
    Rule("bigint.unsigned.handling.mode", "precise", "precise", "long", "large values become negative", BINLOG),
    Rule("enable.time.adjuster", "false", "false", "true", "years before 100 are moved", BINLOG),
    Rule("event.deserialization.failure.handling.mode", "fail", "fail", "fail", _SKIPPED, BINLOG),
    Rule("inconsistent.schema.handling.mode", "fail", "fail", "fail", _SKIPPED, BINLOG),
    Rule("lob.enabled", "true", "true", "false", "CLOB and BLOB values are left out", (ORACLE,)),
)

_CLASS = "connector.class"
_KEYS = "message.key.columns"
_IDENTITIES = "replica.identity.autoset.values"
_SNAPSHOT = "snapshot.mode"
_SIGNALS = "signal.data.collection"
_READ_ONLY = "read.only"
_NO_ROWS = ("never", "no_data", "schema_only")
_SERVER = "debezium.source."  # Debezium Server's prefix. As a name among the kept settings, it marks them as Server's.
# Only these are kept. The others hold passwords.
_KEPT = {_CLASS, _KEYS, _IDENTITIES, _SNAPSHOT, _SIGNALS, _READ_ONLY, _SERVER, *(rule.name for rule in RULES)}
# Debezium Server's prefixes, from the weakest to the strongest.
_PREFIXES = {"": "", _SERVER: "", "debezium.format.": "value.converter."}
_PREFIXES |= {"debezium.format.value.": "value.converter."}
_PROPERTY = re.compile(r"^[ \t]*([^\s=:#!][^\s=:]*)[ \t]*[=:]?[ \t]*((?:\\\n|\\.|[^\\\n])*)", re.MULTILINE)


def read_settings(given: Any) -> dict[str, str]:
    """Return the settings that bear on a load, from a mapping, a .properties file or Kafka Connect's JSON."""
    if isinstance(given, str | os.PathLike):
        given = _read_file(given)
    if isinstance(given, Mapping) and isinstance(given.get("config"), Mapping):
        given = given["config"]
    if not isinstance(given, Mapping):
        raise ValueError("it should be the connector's settings, or the path of their .properties or .json file")
    settings = {}
    is_server = _SERVER + _CLASS in given  # which passes over a line without its prefix
    if is_server:
        settings[_SERVER] = "true"
        settings["value.converter"] = _JSON if given.get("debezium.format.value", "json") == "json" else ""
    for prefix, replacement in _PREFIXES.items():
        if is_server and not prefix:
            continue
        for name, value in given.items():
            own = replacement + str(name).removeprefix(prefix)
            if str(name).startswith(prefix) and own in _KEPT:
                settings[own] = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if not settings.get(_CLASS):
        raise ValueError(f"it has no {_CLASS}, so it is not the whole of a connector's settings")
    return settings


def _read_file(spelled: str | os.PathLike[str]) -> Any:
    """Return what a file holds. The errors quote neither it nor its name, which may be the settings themselves."""
    path = os.fspath(spelled)
    try:
        text = in_project(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"its file cannot be read ({error.strerror})") from None
    if not text.lstrip().startswith("{"):
        return {name: _unescaped(value) for name, value in _PROPERTY.findall(text)}
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"its file is not JSON, at line {error.lineno}") from None


def _unescaped(value: str) -> str:
    joined = re.sub(r"\\\n[ \t]*", "", value)
    return re.sub(r"\\(.)", r"\1", joined)


def connector_of(settings: Mapping[str, str]) -> str:
    """Return the name that the connector has in its events."""
    name = settings[_CLASS].rpartition(".")[2].lower().removesuffix("connector")
    return POSTGRESQL if name == "postgres" else name


def _line(settings: Mapping[str, str], name: str, value: str) -> str:
    """Return a setting as its file must spell it."""
    if _SERVER not in settings:
        return f"{name}={value}"
    if name == "value.converter":
        return "debezium.format.value=json"
    if name.startswith("value.converter."):
        return f"debezium.format.value.{name.removeprefix('value.converter.')}={value}"
    return f"{_SERVER}{name}={value}"


def _lines_to_set(settings: Mapping[str, str], connector: str) -> str:
    """Return the lines that the settings lack, each under a comment that says why. They can be pasted as they are."""
    lines = []
    for rule in RULES:
        applies = not rule.connectors or connector in rule.connectors
        if applies and not re.fullmatch(rule.accepted, settings.get(rule.name, rule.default), re.IGNORECASE):
            lines.append(f"# Otherwise {rule.loss}.\n{_line(settings, rule.name, rule.wanted)}")
    can_snapshot_later = _SIGNALS in settings or settings.get(_READ_ONLY) == "true"
    if settings.get(_SNAPSHOT, "").lower() in _NO_ROWS and not can_snapshot_later:
        lines.append(f"# Otherwise the rows that never change make no event.\n{_line(settings, _SNAPSHOT, 'initial')}")
    return "\n".join(lines)


_START_AFRESH = "Then have it take a new snapshot, and load only the events from that on."


def refuse_lossy(settings: Mapping[str, str], label: str) -> None:
    """Refuse settings under which events do not tell all that happened."""
    if lines := _lines_to_set(settings, connector_of(settings)):
        raise ConfigError(
            f"Nothing was loaded from {label}: its connector's settings lose information. Give the connector these "
            f"lines. {_START_AFRESH}\n{lines}"
        )


def lacking_settings(connector: str, label: str) -> ConfigError:
    """Return the error for a connector's events that come without its settings."""
    return ConfigError(
        f"Nothing was loaded from {label}: by default Debezium leaves changes out, and its events do not show that. "
        "Set connector= to the connector's .properties or .json file, which must have these lines. If it lacks any, "
        f"add them. {_START_AFRESH}\n{_lines_to_set({}, connector)}",
        option="connector",
    )


def declared_key(settings: Mapping[str, str], table: str) -> set[str]:
    """Return the columns, in lower case, that the settings name as the key of `schema.table`."""
    columns = _for_table(settings.get(_KEYS, "").split(";"), table)
    return {name.strip().casefold() for name in columns.split(",") if name.strip()}


def logs_whole_rows(settings: Mapping[str, str], table: str) -> bool:
    """Return whether the connector gives `schema.table` REPLICA IDENTITY FULL."""
    return _for_table(settings.get(_IDENTITIES, "").split(","), table).upper() == "FULL"


def _for_table(entries: list[str], table: str) -> str:
    """Return the value of the first entry `pattern:value` that is about the table."""
    for entry in entries:
        pattern, _, value = entry.strip().rpartition(":")
        try:
            if re.fullmatch(pattern, table, re.IGNORECASE):
                return value.strip()
        except re.error:  # Java's patterns are not all Python's
            continue
    return ""
