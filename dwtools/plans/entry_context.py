"""Work on one table of a plan is done in the plan's project, and gives its advice in the plan's syntax."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from dwtools.config.project import within
from dwtools.plans.advice import advised, advising, in_plan

Method = TypeVar("Method", bound=Callable[..., Any])


def of_entry(method: Method) -> Method:
    """Decorate a method of `PlanTable`. An entry that is written in no file keeps Python's syntax."""

    @wraps(method)
    def work(table: Any, *arguments: Any, **options: Any) -> Any:
        with within(table.project):
            if table.location.file is None:
                return method(table, *arguments, **options)
            with advising(in_plan):
                return advised(method(table, *arguments, **options), in_plan)

    return cast(Method, work)
