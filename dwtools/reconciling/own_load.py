"""Finding the load that a table is verified by: its own kind, with the options that it was last loaded with."""

from typing import Any

from dwtools.core.errors import ConfigError
from dwtools.dimensions.options import ScdOptions
from dwtools.kinds import KINDS
from dwtools.ledger.positions import read_position
from dwtools.loading.attempt import Attempt, last_position
from dwtools.loading.kind import LoadKind
from dwtools.loading.load import source_of
from dwtools.loading.options import LoadOptions
from dwtools.tables import File, Table


def kind_of(target: Table, given: dict[str, Any]) -> tuple[LoadKind, dict[str, Any]]:
    """Return the kind of load that owns the table, and the remembered options that are that kind's own."""
    position = last_position(target, "", None)
    if position is None:
        return _kind_from_options(given), {}
    owner = position.owner
    if owner.kind == "distribute":  # its source has other clients' rows too
        raise ConfigError(
            f"{target.label} is delivered by dw.distribute, which alone knows whose rows it may have. "
            "That verifies and repairs it in each run, and with dry_run=True only compares.",
            option="dry_run",
        )
    is_taken_over = given.get("adopt") and not owner.keeps
    if is_taken_over or owner.kind == "load":
        return _kind_from_options(given), {}
    if owner.kind not in KINDS:
        raise ConfigError(
            f"{target.label} is loaded by the kind {owner.kind!r}, which this dwtools does not know, so it cannot be "
            "verified. Upgrade dwtools or, if the kind is your own, list it in dwtools/kinds.py."
        )
    remembered = position.state.options.items()
    lasting = {name: value for name, value in remembered if name not in LoadOptions.model_fields or name == "key"}
    return KINDS[owner.kind], lasting


def _kind_from_options(given: dict[str, Any]) -> LoadKind:
    only_for_scd = ScdOptions.model_fields.keys() - LoadOptions.model_fields.keys()
    return KINDS["scd" if given.keys() & only_for_scd else "load"]


def as_last_loaded(attempt: Attempt, source: Table, options: LoadOptions, repair: bool) -> tuple[Table, LoadOptions]:
    """Return the source and the options to verify with. What the caller left open is as the table's own load had it."""
    kind = KINDS[options.function].options
    remembered = {name: value for name, value in _remembered(attempt, options).items() if name in kind.accepted()}
    own = kind.check(source.label, options.lasting | remembered)
    source = _read_as_before(source, own)

    stated = options.model_fields_set & kind.model_fields.keys()
    given = {name: getattr(options, name) for name in stated if getattr(options, name) is not None}
    typed_by_source = {name.lower() for name in source.types}
    types = {name: type for name, type in own.types.items() if name.lower() not in typed_by_source}
    for_verification = {
        "types": types | options.types,
        "adopt": options.adopt or not repair,  # just to look, one need not own the table
        "dry_run": not repair,
        "full": False,
        "interval": None,
    }
    return source, own.model_copy(update=given | for_verification)


def _remembered(attempt: Attempt, options: LoadOptions) -> dict[str, Any]:
    """Return the options of the table's last load, unless the table is being taken over."""
    position = read_position(attempt.ledger, attempt.entry.table_name)
    if position is None or (options.adopt and not position.owner.keeps):
        return {}
    owner = position.owner
    return {"key": owner.key, "cursor": owner.cursor or False, "capture": owner.capture, **position.state.options}


def _read_as_before(source: Table, own: LoadOptions) -> Table:
    """Return a file as the table's last load read it, but for the options that the file itself states."""
    if not isinstance(source, File):
        return source
    if own.for_file:
        stated = source.options.model_dump(exclude_defaults=True, exclude={"types"})
        unstated = {name: value for name, value in own.for_file.items() if name not in stated}
        source = source.with_options(unstated)
    if own.capture == "debezium" and source.format in ("jsonl", "json"):
        return source_of(source, own)
    return source
