"""Rows that go to no workspace, although nobody has said that their client gets nothing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dwtools.config.spelling import names_in
from dwtools.core.errors import ConfigError
from dwtools.core.names import plural
from dwtools.core.sensitive import Sensitive
from dwtools.delivery.workspaces.options import CLIENT_NAME
from dwtools.delivery.workspaces.recipients import Recipient, is_client_id
from dwtools.delivery.workspaces.result import listed


@dataclass(frozen=True)
class Unserved:
    """The clients that are meant to have no workspace. None stands for the rows without a client."""

    clients: frozenset[str | None] = frozenset()
    is_everyone: bool = False

    @classmethod
    def read(cls, given: Any) -> "Unserved":
        """`given` is a client id, a list of them, or True for all."""
        if isinstance(given, bool):
            return cls(is_everyone=given)
        ids = list(names_in(given))
        if not all(map(is_client_id, ids)):
            raise ConfigError("unserved= takes client ids that are text or integers. Put them in quotes.")
        return cls(frozenset(None if id is None else str(id) for id in ids))

    def forgotten(self, counts: Mapping[str | None, int], recipients: Iterable[Recipient]) -> dict[str | None, int]:
        """Return the row counts of the clients that have no workspace, and are not meant to lack one."""
        if self.is_everyone:
            return {}
        known = self.clients | {each.client for each in recipients if each.client is not None}
        return {client: count for client, count in counts.items() if client not in known}


def describe_forgotten(dataset: str, counts: Mapping[str | None, int], sensitive: Sensitive) -> list[str]:
    """Say which of a dataset's rows go nowhere, and what to do."""
    found = []
    clients = sorted(client for client in counts if client is not None)
    if clients:
        rows = plural(sum(counts[client] for client in clients), "row")
        names = "" if CLIENT_NAME in sensitive else f" ({listed(map(repr, clients))})"
        found.append(
            f"{dataset} has {rows} of {plural(len(clients), 'client')} without a workspace{names}. "
            "Give each a workspace or, if it is to get nothing, list its id in unserved=."
        )
    if None in counts:
        found.append(
            f"{dataset} has {plural(counts[None], 'row')} whose {CLIENT_NAME} is NULL. "
            "Fill it in or, if nobody is to get them, list None (null in YAML) in unserved=."
        )
    return found
