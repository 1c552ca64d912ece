"""Keep a data warehouse provably equal to its sources."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dwtools.core.version import __version__ as __version__

if TYPE_CHECKING:
    from dwtools.capture.audit_layer import audit_sql as audit_sql
    from dwtools.capture.audit_layer import install_audit as install_audit
    from dwtools.capture.audit_layer import remove_audit as remove_audit
    from dwtools.capture.log import drop_slot as drop_slot
    from dwtools.capture.log import slots as slots
    from dwtools.config.project import use_project as use_project
    from dwtools.core.errors import ConfigError as ConfigError
    from dwtools.core.errors import DataError as DataError
    from dwtools.core.errors import EngineError as EngineError
    from dwtools.core.errors import Error as Error
    from dwtools.core.errors import HaltError as HaltError
    from dwtools.core.errors import TransientError as TransientError
    from dwtools.diffing.diff import diff as diff
    from dwtools.dimensions.as_of import as_of as as_of
    from dwtools.dimensions.hierarchies.hierarchy import hierarchy as hierarchy
    from dwtools.dimensions.scd import scd as scd
    from dwtools.dimensions.special.calendar import date_dimension as date_dimension
    from dwtools.dimensions.special.derived import junk_dimension as junk_dimension
    from dwtools.dimensions.special.derived import rollup as rollup
    from dwtools.dimensions.special.replicas import replicate as replicate
    from dwtools.dimensions.special.replicas import subset as subset
    from dwtools.dimensions.special.sheets import export_sheet as export_sheet
    from dwtools.dimensions.special.sheets import sheet_dimension as sheet_dimension
    from dwtools.dimensions.special.sheets import static_dimension as static_dimension
    from dwtools.dimensions.special.time_of_day import time_dimension as time_dimension
    from dwtools.dimensions.timeline import timeline as timeline
    from dwtools.distribution.distribute import distribute as distribute
    from dwtools.distribution.status import distribution_status as distribution_status
    from dwtools.environments.promotion import promotion as promotion
    from dwtools.facts.accumulating import accumulating_snapshot as accumulating_snapshot
    from dwtools.facts.aggregates.aggregate import aggregate as aggregate
    from dwtools.facts.aggregates.aggregate import cube as cube
    from dwtools.facts.aggregates.pivot import pivot as pivot
    from dwtools.facts.bridge import bridge as bridge
    from dwtools.facts.fact import fact as fact
    from dwtools.facts.lookup import Lookup as Lookup
    from dwtools.facts.periodic import periodic_snapshot as periodic_snapshot
    from dwtools.governance.access import access as access
    from dwtools.governance.backup.backup import backup as backup
    from dwtools.governance.backup.restore import restore as restore
    from dwtools.governance.backup.verify import verify_backup as verify_backup
    from dwtools.governance.lineage.build import lineage as lineage
    from dwtools.governance.trace import trace as trace
    from dwtools.governance.trail import trail as trail
    from dwtools.hashing.keyed import hash_value as hash_value
    from dwtools.hashing.rows import row_hash as row_hash
    from dwtools.loading.load import load as load
    from dwtools.loading.suspense.corrections import export_held as export_held
    from dwtools.loading.suspense.dropping import drop_held as drop_held
    from dwtools.mail.notify import send_mail as send_mail
    from dwtools.mapping.check import check_mapping as check_mapping
    from dwtools.mapping.consolidate import consolidate as consolidate
    from dwtools.mapping.draft import draft_mapping as draft_mapping
    from dwtools.matching.dedupe import dedupe as dedupe
    from dwtools.monitoring.status import status as status
    from dwtools.plans.locations import source as source
    from dwtools.plans.plan import plan_table as plan_table
    from dwtools.plans.plan import read_plan as read_plan
    from dwtools.profiling.profile import profile as profile
    from dwtools.propagation.propagate import propagate as propagate
    from dwtools.quality.screen import screen as screen
    from dwtools.reconciling.reconcile import reconcile as reconcile
    from dwtools.runs.nightly import start_run as start_run
    from dwtools.runs.propagation import propagate_all as propagate_all
    from dwtools.tables import Database as Database
    from dwtools.tables import Table as Table
    from dwtools.tables import connect as connect
    from dwtools.tables import read as read
    from dwtools.terminology.repository import code_map as code_map
    from dwtools.terminology.repository import code_system as code_system
    from dwtools.terminology.repository import descendants as descendants

# Imported on first use, so that `import dwtools` and the command line start at once.
_NAMES = {
    "capture.audit_layer": "audit_sql install_audit remove_audit",
    "capture.log": "drop_slot slots",
    "config.project": "use_project",
    "mapping.check": "check_mapping",
    "mapping.consolidate": "consolidate",
    "mapping.draft": "draft_mapping",
    "matching.dedupe": "dedupe",
    "core.errors": "ConfigError DataError EngineError Error HaltError TransientError",
    "propagation.propagate": "propagate",
    "distribution.distribute": "distribute",
    "distribution.status": "distribution_status",
    "diffing.diff": "diff",
    "dimensions.as_of": "as_of",
    "dimensions.hierarchies.hierarchy": "hierarchy",
    "dimensions.scd": "scd",
    "dimensions.special.calendar": "date_dimension",
    "dimensions.special.time_of_day": "time_dimension",
    "dimensions.special.replicas": "replicate subset",
    "dimensions.special.derived": "junk_dimension rollup",
    "dimensions.special.sheets": "export_sheet sheet_dimension static_dimension",
    "dimensions.timeline": "timeline",
    "facts.accumulating": "accumulating_snapshot",
    "facts.aggregates.aggregate": "aggregate cube",
    "facts.aggregates.pivot": "pivot",
    "facts.bridge": "bridge",
    "facts.fact": "fact",
    "facts.lookup": "Lookup",
    "facts.periodic": "periodic_snapshot",
    "governance.access": "access",
    "governance.backup.restore": "restore",
    "governance.backup.verify": "verify_backup",
    "governance.trace": "trace",
    "governance.trail": "trail",
    "hashing.keyed": "hash_value",
    "hashing.rows": "row_hash",
    "governance.backup.backup": "backup",
    "governance.lineage.build": "lineage",
    "mail.notify": "send_mail",
    "runs.nightly": "start_run",
    "plans.locations": "source",
    "plans.plan": "plan_table read_plan",
    "environments.promotion": "promotion",
    "runs.propagation": "propagate_all",
    "monitoring.status": "status",
    "loading.suspense.corrections": "export_held",
    "loading.suspense.dropping": "drop_held",
    "loading.load": "load",
    "profiling.profile": "profile",
    "quality.screen": "screen",
    "reconciling.reconcile": "reconcile",
    "tables": "Database Table connect read",
    "terminology.repository": "code_map code_system descendants",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)


if "ipykernel" in sys.modules:
    import_module("dwtools.core.tracebacks").redact_if_unattended()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dwtools' has no attribute {name!r}")
    return getattr(import_module(f"dwtools.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
