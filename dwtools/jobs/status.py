"""`dwtools status`: how a plan's tables stand, and what its sources are keeping for it."""

from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any

from dwtools.capture.log import slots
from dwtools.core.errors import Error
from dwtools.core.names import plural
from dwtools.dialects.logs import Slot
from dwtools.display import Result
from dwtools.jobs.outcome import Mart, Outcome, flags_in_words, outcomes_of
from dwtools.jobs.plan import Plan
from dwtools.jobs.sites import Site
from dwtools.ledger.loads import loads_since, recent_loads
from dwtools.ledger.runs import read_flag
from dwtools.tables.database import locate


@dataclass(frozen=True, repr=False)
class Status(Result):
    template = "status"

    warehouse: str
    flag: str | None
    tables: tuple[Outcome, ...]  # each as its last load left it
    slots: tuple[tuple[str, Slot], ...]  # with the name of each one's database
    problems: tuple[str, ...]  # sources that could not be asked
    marts: tuple[Mart, ...] = ()

    @property
    def attention(self) -> list[str]:
        down = [mart for mart in self.marts if mart.problem]
        apart = {name for mart in down for name in mart.tables}
        return [
            *(f"{t.name}: {self.state(t)}" for t in self.tables if t.needs_attention and t.name not in apart),
            *(mart.problem for mart in down),
            *(f"The slot {slot.name} is lost" for _, slot in self.slots if slot.is_lost),
            *self.problems,
        ]

    @staticmethod
    def last_run(table: Outcome) -> datetime | None:
        return table.last.started_at if table.last and table.last.load_id else None

    @staticmethod
    def state(table: Outcome) -> str:
        if table.last and not table.last.load_id:
            return "unknown"
        if table.last is None or table.last.status == "running":
            return "never loaded" if table.last is None else "running, or killed"
        counts = {"held": table.held, "rejected": table.total("rejected")}
        return ", ".join([table.status, *(f"{plural(n, 'row')} {what}" for what, n in counts.items() if n)])

    @property
    def ok(self) -> bool:
        return not self.attention

    def to_dict(self) -> dict[str, Any]:
        def plain(table: Outcome) -> dict[str, Any]:
            last = table.last
            facts = (
                {"started_at": last.started_at.isoformat(), "rows": last.target_rows} if last and last.load_id else {}
            )
            return {"status": self.state(table), "held": table.held, **facts}

        return {
            "ok": self.ok,
            "warehouse": self.warehouse,
            "flag": self.flag,
            "marts": {mart.name: {"flag": mart.flag, "problem": mart.problem} for mart in self.marts},
            "tables": {table.name: plain(table) for table in self.tables},
            "slots": [{"database": database, **asdict(slot)} for database, slot in self.slots],
            "problems": list(self.problems),
        }

    def __str__(self) -> str:
        verdict = "; ".join(self.attention) or f"{plural(len(self.tables), 'table')} loaded"
        flags = flags_in_words(self.flag, self.marts)
        return f"{self.warehouse}: {verdict}" + (f" ({flags})" if flags else "")


def status(plan: Plan) -> Status:
    """The last load of each of a plan's tables, and the backlog of each log slot in its sources. Nothing is written."""
    flag, tables = _standing(plan.sites[0])
    marts, down = [], set()
    for site in plan.sites[1:]:
        try:
            own_flag, own = _standing(site)
            mart = Mart(site.spelled, own_flag, "", tuple(site.tables))
        except Error as error:
            mart, own = site.unreachable(error)
            down.add(site.database.address.place)
        marts.append(mart)
        tables += own
    found, problems = [], []
    for label, database in {t.database.label: t.database for t in plan.tables if t.database}.items():
        try:
            found += [(label, slot) for slot in slots(database)] if database.address.place not in down else []
        except Error as error:
            problems.append(f"Slots could not be listed. {error}")
    return Status(plan.warehouse.label, flag, tables, tuple(found), tuple(problems), tuple(marts))


def _standing(site: Site) -> tuple[str | None, tuple[Outcome, ...]]:
    """Its completion flag and its tables."""
    tables = []
    with site.ledger() as ledger:
        for shown, relation in site.tables.items():
            name = str(locate(ledger.session, relation)[0])
            last = recent_loads(ledger, name, 2**62, 1) if ledger.exists else []
            since = outcomes_of(loads_since(ledger, last[0].load_id, table_name=name) if last else ())
            tables.append(replace(since.get(name.casefold(), Outcome(name, None)), name=shown))
        return read_flag(ledger), tuple(tables)
