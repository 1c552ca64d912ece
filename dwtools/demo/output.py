"""The demo's output stage: what each of the practice's three clinics is given."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dwtools.dialects import TableName
from dwtools.tables import Database

CLINICS = {"harbor": range(1, 5), "hillside": range(5, 9), "midtown": range(9, 13)}  # with their clinicians
_VISITS = {
    "id": "cp__visit_id",
    "patient_id": "r__patient_id",
    "clinician_id": "r__clinician_id",
    "started": "d__started",
    "kind": "a__kind",
    "status": "a__status",
    "charge": "f__charge",
    "updated_at": "x__timestamp",
}
_PAYERS = {"payer_id": "cp__payer_id", "name": "a__name", "copay": "f__copay"}


def create_output(warehouse: Database, folder: Path) -> None:
    """Make the datasets, as views, and say where they go."""

    def renamed(table: str, names: dict[str, str]) -> Any:
        return sa.select(*(sa.column(old).label(new) for old, new in names.items())).select_from(sa.table(table))

    clinic = sa.case(*((sa.column("clinician_id").in_(list(ids)), name) for name, ids in CLINICS.items()))
    with warehouse.session(write=True) as session:
        visits = renamed("visits", _VISITS).add_columns(clinic.label("x__client_id"))
        session.define_view(TableName("out_visits"), visits)
        session.define_view(TableName("out_payers"), renamed("payers", _PAYERS))
    (folder / "params" / "distribute.yml").write_text(
        "# Parameters of notebooks/distribute.ipynb.\nwarehouse: warehouse\nshared: [out_payers]\n"
        "workspaces:  # a connection, then its client id\n" + "".join(f"  {name}: {name}\n" for name in CLINICS),
        encoding="utf-8",
    )
