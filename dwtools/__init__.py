"""Keep a data warehouse provably equal to its sources."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dwtools.core.errors import ConfigError, DataError, EngineError, Error, HaltError, TransientError
from dwtools.core.version import __version__ as __version__

if TYPE_CHECKING:
    from dwtools.capture.audit_layer import audit_sql, install_audit, remove_audit
    from dwtools.capture.log import drop_slot, slots
    from dwtools.conforming.mapping.check import check_mapping
    from dwtools.conforming.mapping.consolidate import consolidate
    from dwtools.conforming.mapping.draft import draft_mapping
    from dwtools.conforming.matching.dedupe import dedupe
    from dwtools.delivery.files.propagate import propagate
    from dwtools.delivery.workspaces.distribute import distribute
    from dwtools.delivery.workspaces.status import distribution_status
    from dwtools.diffing.diff import diff
    from dwtools.diffing.result import Diff
    from dwtools.dimensions.as_of import as_of
    from dwtools.dimensions.hierarchies.hierarchy import hierarchy
    from dwtools.dimensions.result import ScdResult
    from dwtools.dimensions.scd import scd
    from dwtools.dimensions.special.calendar import date_dimension
    from dwtools.dimensions.special.clock import time_dimension
    from dwtools.dimensions.special.copying import replicate, subset
    from dwtools.dimensions.special.derived import junk_dimension, rollup
    from dwtools.dimensions.special.written import export_sheet, sheet_dimension, static_dimension
    from dwtools.dimensions.timeline import Timeline, timeline
    from dwtools.facts.accumulating import accumulating_snapshot
    from dwtools.facts.aggregates.aggregate import aggregate, cube
    from dwtools.facts.aggregates.pivot import pivot
    from dwtools.facts.bridge import bridge
    from dwtools.facts.fact import fact
    from dwtools.facts.lookup import Lookup
    from dwtools.facts.periodic import periodic_snapshot
    from dwtools.facts.result import FactResult
    from dwtools.governance.access import access
    from dwtools.governance.backup.restore import restore
    from dwtools.governance.backup.verify import verify_backup
    from dwtools.governance.trace import Trace, trace
    from dwtools.governance.trail import trail
    from dwtools.hashing.keyed import hash_value
    from dwtools.hashing.rows import row_hash
    from dwtools.jobs.backup import backup
    from dwtools.jobs.forecast import Promotion
    from dwtools.jobs.lineage.build import lineage
    from dwtools.jobs.lineage.result import Lineage
    from dwtools.jobs.mail.notifying import send_mail
    from dwtools.jobs.nightly import start_run
    from dwtools.jobs.places import source
    from dwtools.jobs.plan import plan_table, read_plan
    from dwtools.jobs.promotion import promotion
    from dwtools.jobs.propagation import propagate_all
    from dwtools.jobs.status import status
    from dwtools.loading.corrections import export_held
    from dwtools.loading.load import load
    from dwtools.loading.result import LoadResult
    from dwtools.profiling.profile import profile
    from dwtools.profiling.result import Profile
    from dwtools.quality.result import Screening
    from dwtools.quality.screen import screen
    from dwtools.reconciling.reconcile import reconcile
    from dwtools.reconciling.result import Reconciliation
    from dwtools.tables import Database, Table, connect, read
    from dwtools.terminology.repository import code_map, code_system, descendants

__all__ = [
    "ConfigError",
    "DataError",
    "Database",
    "Diff",
    "EngineError",
    "Error",
    "FactResult",
    "HaltError",
    "Lineage",
    "LoadResult",
    "Lookup",
    "Profile",
    "Promotion",
    "Reconciliation",
    "ScdResult",
    "Screening",
    "Table",
    "Timeline",
    "Trace",
    "TransientError",
    "access",
    "accumulating_snapshot",
    "aggregate",
    "as_of",
    "audit_sql",
    "backup",
    "bridge",
    "check_mapping",
    "code_map",
    "code_system",
    "connect",
    "consolidate",
    "cube",
    "date_dimension",
    "dedupe",
    "descendants",
    "diff",
    "distribute",
    "distribution_status",
    "draft_mapping",
    "drop_slot",
    "export_held",
    "export_sheet",
    "fact",
    "hash_value",
    "hierarchy",
    "install_audit",
    "junk_dimension",
    "lineage",
    "load",
    "periodic_snapshot",
    "pivot",
    "plan_table",
    "profile",
    "promotion",
    "propagate",
    "propagate_all",
    "read",
    "read_plan",
    "reconcile",
    "remove_audit",
    "replicate",
    "restore",
    "rollup",
    "row_hash",
    "scd",
    "screen",
    "send_mail",
    "sheet_dimension",
    "slots",
    "source",
    "start_run",
    "static_dimension",
    "status",
    "subset",
    "time_dimension",
    "timeline",
    "trace",
    "trail",
    "verify_backup",
]

# Imported on first use, so that `import dwtools` and the command line start at once.
_HOMES = {
    "dedupe": "conforming.matching.dedupe",
    "distribute": "delivery.workspaces.distribute",
    "distribution_status": "delivery.workspaces.status",
    "propagate": "delivery.files.propagate",
    "propagate_all": "jobs.propagation",
    "consolidate": "conforming.mapping.consolidate",
    "check_mapping": "conforming.mapping.check",
    "draft_mapping": "conforming.mapping.draft",
    "backup": "jobs.backup",
    "restore": "governance.backup.restore",
    "verify_backup": "governance.backup.verify",
    "trail": "governance.trail",
    "bridge": "facts.bridge",
    "export_sheet": "dimensions.special.written",
    "sheet_dimension": "dimensions.special.written",
    "static_dimension": "dimensions.special.written",
    "rollup": "dimensions.special.derived",
    "junk_dimension": "dimensions.special.derived",
    "subset": "dimensions.special.copying",
    "replicate": "dimensions.special.copying",
    "accumulating_snapshot": "facts.accumulating",
    "periodic_snapshot": "facts.periodic",
    "FactResult": "facts.result",
    "Lookup": "facts.lookup",
    "fact": "facts.fact",
    "Database": "tables",
    "Table": "tables",
    "connect": "tables",
    "read": "tables",
    "diff": "diffing.diff",
    "Diff": "diffing.result",
    "access": "governance.access",
    "hash_value": "hashing.keyed",
    "row_hash": "hashing.rows",
    "profile": "profiling.profile",
    "Profile": "profiling.result",
    "screen": "quality.screen",
    "Screening": "quality.result",
    "reconcile": "reconciling.reconcile",
    "Reconciliation": "reconciling.result",
    "export_held": "loading.corrections",
    "load": "loading.load",
    "LoadResult": "loading.result",
    "scd": "dimensions.scd",
    "ScdResult": "dimensions.result",
    "as_of": "dimensions.as_of",
    "timeline": "dimensions.timeline",
    "Timeline": "dimensions.timeline",
    "hierarchy": "dimensions.hierarchies.hierarchy",
    "aggregate": "facts.aggregates.aggregate",
    "cube": "facts.aggregates.aggregate",
    "pivot": "facts.aggregates.pivot",
    "date_dimension": "dimensions.special.calendar",
    "time_dimension": "dimensions.special.clock",
    "code_system": "terminology.repository",
    "code_map": "terminology.repository",
    "descendants": "terminology.repository",
    "install_audit": "capture.audit_layer",
    "remove_audit": "capture.audit_layer",
    "audit_sql": "capture.audit_layer",
    "slots": "capture.log",
    "drop_slot": "capture.log",
    "lineage": "jobs.lineage.build",
    "Lineage": "jobs.lineage.result",
    "promotion": "jobs.promotion",
    "Promotion": "jobs.forecast",
    "trace": "governance.trace",
    "Trace": "governance.trace",
    "plan_table": "jobs.plan",
    "source": "jobs.places",
    "read_plan": "jobs.plan",
    "status": "jobs.status",
    "start_run": "jobs.nightly",
    "send_mail": "jobs.mail.notifying",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dwtools' has no attribute {name!r}")
    return getattr(import_module(f"dwtools.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
