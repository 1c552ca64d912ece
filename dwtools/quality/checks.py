"""A compiled screen: the parts that it adds to the scans that all screens share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from dwtools.dialects import Expression
from dwtools.quality.outcomes import Outcome


@dataclass(frozen=True)
class RowCheck:
    """A row fails if it is `checked` and `is_bad`, or if `find` gives its NUMBER."""

    checked: Expression
    is_bad: Expression = field(default_factory=sa.false)  # never NULL
    find: Callable[[], sa.Select[Any] | None] = lambda: None  # for what takes a join


@dataclass(frozen=True)
class TableCheck:
    """A check of the table as a whole: `judge` is given the value of each of the `measures`."""

    measures: Sequence[Expression]  # aggregates
    judge: Callable[..., Outcome]


Check = RowCheck | TableCheck
