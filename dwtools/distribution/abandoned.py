"""Tables that stay in a workspace, going stale, after their dataset has left the warehouse."""

from collections.abc import Iterable, Mapping

from dwtools.core.errors import Error
from dwtools.core.names import find
from dwtools.dialects import TableName
from dwtools.distribution.bindings import Survey, origin_of
from dwtools.distribution.result import listed
from dwtools.tables import Database
from dwtools.tables.database import locate


def describe_abandoned(
    warehouse: Database, prefix: str, known: Mapping[str, TableName], surveys: Iterable[Survey]
) -> list[str]:
    """Say which tables were delivered from this warehouse and prefix, and have no dataset any more."""
    schema = next(iter(known.values())).schema
    start = prefix.rpartition(".")[2].casefold()
    workspaces: dict[str, list[str]] = {}
    for survey in surveys:
        for delivered in survey.tables.values():
            dataset = delivered.binding.dataset
            if find(dataset, known) or not dataset.casefold().startswith(start):
                continue
            origin = origin_of(warehouse, TableName(dataset, schema), survey.recipient)
            if delivered.binding.is_from(origin) and _is_still_there(survey, dataset):
                workspaces.setdefault(dataset, []).append(survey.recipient.name)
    return [
        f"{dataset} is no longer a dataset, so its table in {listed(names)} is going stale. "
        "Make the dataset again, or drop or rename that table."
        for dataset, names in workspaces.items()
    ]


def _is_still_there(survey: Survey, dataset: str) -> bool:
    """Return whether a workspace still has a dataset's table. If it cannot be asked, it is taken to have it."""
    try:
        with survey.recipient.database.session() as session:
            return locate(session, survey.recipient.name_of(dataset))[1]
    except Error:
        return True
