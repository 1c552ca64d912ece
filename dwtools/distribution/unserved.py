"""Rows that go to no workspace, although nobody has said that their client gets nothing."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dwtools.config.scalars import names_in
from dwtools.core.errors import ConfigError
from dwtools.core.names import plural
from dwtools.core.sensitive import Sensitive
from dwtools.distribution.options import CLIENT_NAME
from dwtools.distribution.recipients import Recipient, is_client_id
from dwtools.distribution.result import listed

_OCTAL = re.compile("0[0-7]+")  # in YAML 1.1


@dataclass(frozen=True)
class Unserved:
    """The clients that are meant to have no workspace. None stands for the rows without a client."""

    clients: frozenset[str | None] = frozenset()
    is_everyone: bool = False

    @classmethod
    def read(cls, given: Any) -> "Unserved":
        """Read `unserved=`, which is a client id, a list of them, or True for all."""
        if isinstance(given, bool):
            return cls(is_everyone=given)
        ids = list(names_in(given))
        if not all(map(is_client_id, ids)):
            raise ConfigError(
                "unserved= takes client ids that are text or integers. Put them in quotes.", option="unserved"
            )
        return cls(frozenset(None if id is None else str(id) for id in ids))

    def forgotten(self, counts: Mapping[str | None, int], recipients: Iterable[Recipient]) -> dict[str | None, int]:
        """Return the row counts of the clients that have no workspace, and are not meant to lack one."""
        if self.is_everyone:
            return {}
        known = self.clients | {each.client for each in recipients if each.client is not None}
        return {client: count for client, count in counts.items() if client not in known}


def refuse_misread_ids(forgotten: Iterable[str | None], recipients: Iterable[Recipient]) -> None:
    """Refuse a workspace whose client id may be YAML's reading of one that has no workspace.

    Papermill reads an unquoted 010 as 8, and would so give one client another's rows.
    """
    numbered = {each.client: each for each in recipients if each.is_numbered}
    for client in forgotten:
        if client and _OCTAL.fullmatch(client) and (recipient := numbered.get(str(int(client, 8)))):
            raise ConfigError(
                f"The client id of the workspace {recipient.name} is a number, and the datasets have another id that "
                "YAML reads as that number, as it reads 010 as 8. Put the id in quotes."
            )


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
