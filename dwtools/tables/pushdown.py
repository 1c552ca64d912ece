"""Where a job's rows are worked on: in the cluster that has them all, if it can do that exactly, and else here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

from dwtools.core.errors import EngineError
from dwtools.core.notes import Note
from dwtools.dialects import NotPortableError, Workspace, cluster_workspace, is_cluster
from dwtools.tables.database import DatabaseTable, workspace_near
from dwtools.tables.table import Table

Done = TypeVar("Done")


@contextmanager
def placed(
    job: Callable[[Workspace], Done],
    tables: Sequence[Table],
    here: Callable[[], AbstractContextManager[Workspace]],
    obstacle: str = "",
) -> Iterator[Done]:
    """Run a job and yield its result, with its workspace still open. It may be run twice, so it must write no rows.

    An `obstacle` is a reason, known beforehand, why no cluster can do it.
    """
    addresses = [table.database.address for table in tables if isinstance(table, DatabaseTable)]
    clusters = [address for address in addresses if is_cluster(address)]
    if clusters and not obstacle and len(clusters) < len(tables):
        obstacle = "not all of the rows are in it"
    if clusters and not obstacle:
        with ExitStack() as stack:
            try:
                done = job(stack.enter_context(cluster_workspace(clusters)))
            except NotPortableError as error:
                obstacle = str(error)
            else:
                try:
                    yield done
                except NotPortableError as error:
                    raise EngineError(f"{clusters[0].label} could not finish the work: {error}.") from None
                return
    with here() as workspace:
        if clusters:
            workspace.notes = (Note(f"Rows were fetched from the cluster to be worked on here, since {obstacle}."),)
        yield job(workspace)


def look_at(tables: Sequence[Table], job: Callable[[Workspace], Done], others: Sequence[Table] = ()) -> Done:
    """Do a job that only reads some tables, and looks things up in `others`."""
    with placed(job, [*tables, *others], lambda: workspace_near(*tables)) as done:
        return done
