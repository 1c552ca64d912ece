"""A kind of load: what it can be told, and how it plans."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dwtools.core import journal
from dwtools.loading.load import Prepare, as_given, run_loads, source_of
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.options import LoadOptions
from dwtools.loading.planner import Planner
from dwtools.tables import Table


@dataclass(frozen=True)
class LoadKind:
    options: type[LoadOptions]
    planner: type[Planner]
    prepare: Prepare = as_given
    generate: Callable[[Any], Table] | None = None  # makes the rows from the options, if it has no source

    def source(self, given: Any, options: LoadOptions) -> Table:
        """Return the rows to load: those that it generates, or else the source that was given."""
        return self.generate(options) if self.generate else source_of(given, options)

    def load(self, source: Any, target: Table, given: dict[str, Any]) -> Any:
        """Check the options and run the load, as its public function does. An option that is None was not given."""
        stated = {name: value for name, value in given.items() if value is not None}
        options = self.options.check(getattr(target, "label", f"dw.{self.options.function}"), stated)
        rows = self.source(source, options)
        return run_loads(self.planner, rows, target, options, journal.run_id(), prepare=self.prepare)


LOAD = LoadKind(LoadOptions, MergePlanner)
