"""The options of `dw.dedupe`, in Python and in the plan alike."""

import os
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from dwtools.config.options import Names
from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest
from dwtools.loading.options import QUALITY_OPTIONS, SOURCE_OPTIONS, LoadOptions
from dwtools.tables import as_table

CLUSTER = "dw_cluster"
SOURCE = "dw_source"

Role = Literal[
    "name",
    "given_name",
    "middle_name",
    "surname",
    "suffix",
    "birth_date",
    "age",
    "sex",
    "company",
    "address",
    "city",
    "postcode",
    "email",
    "phone",
    "identifier",
    "ignore",
]
Rule = Literal["priority", "latest", "frequent", "complete"]


def _rules(given: Any) -> Any:
    """Return `exact=` as a list of rules.

    Names side by side are one rule, and must all agree, so that no spelling merges more than it seems to.
    """
    if isinstance(given, str):
        return [[given]]
    if not isinstance(given, Iterable):
        return given
    parts = list(given)
    names = [part for part in parts if isinstance(part, str)]
    if names and len(names) < len(parts):
        rules = [[part] if isinstance(part, str) else part for part in parts]
        raise ConfigError(
            f"exact= mixes names with lists. For several rules, make each a list: {rules}.", option="exact"
        )
    return [names] if names else parts


def _each_of(known: tuple[str, ...], noun: str, given: Any) -> Any:
    for word in given.values() if isinstance(given, dict) else ():
        if word not in known:
            raise ConfigError(f"There is no {noun} {word!r}. {suggest(str(word), known)}", value=word)
    return given


def _match(given: Any) -> Any:
    if not isinstance(given, bool | dict):
        raise ValueError("it should be False, or give columns their roles, as in {'col1': 'surname'}")
    return _each_of(get_args(Role), "role", {} if given is True else given)


def _sheet(given: Any) -> Any:
    if given is None:
        return None
    return os.fspath(given) if isinstance(given, str | os.PathLike) else as_table(given)


class DedupeOptions(LoadOptions):
    function = "dedupe"
    takes = (*SOURCE_OPTIONS, *QUALITY_OPTIONS, "key", "rename")

    missing: Literal["delete", "keep"] | None = "delete"
    cluster: Annotated[str, Field(min_length=1)] = CLUSTER
    exact: Annotated[tuple[Annotated[Names, Field(min_length=1)], ...], BeforeValidator(_rules)] = ()
    match: Annotated[Literal[False] | dict[str, Role], BeforeValidator(_match)] = {}  # noqa: RUF012
    threshold: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    survive: Annotated[dict[str, Rule], BeforeValidator(lambda given: _each_of(get_args(Rule), "rule", given))] = {}  # noqa: RUF012
    priority: Names = ()
    source_column: str | None = None
    updated: str | None = None
    reviewed: Annotated[Any, PlainValidator(_sheet)] = None

    @model_validator(mode="after")
    def _rules_have_their_columns(self) -> Self:
        if "latest" in self.survive.values() and not self.updated:
            raise ConfigError(
                "The rule 'latest' needs to know when each row changed. Name that column with updated=.",
                option="updated",
            )
        if "priority" in self.survive.values() and not self.priority:
            raise ConfigError(
                "The rule 'priority' needs the sources, best first. List them in priority=.", option="priority"
            )
        return self

    @property
    def lasting(self) -> dict[str, Any]:
        """The options to remember. The review sheet is not among them: its decisions are kept instead."""
        return super(DedupeOptions, self.model_copy(update={"reviewed": None})).lasting
