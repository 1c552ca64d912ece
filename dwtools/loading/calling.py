"""Calling a function that is a load's source: with the watermark, unless the load needs all its rows."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from dwtools.capture.cursor import from_point, to_point
from dwtools.capture.window import from_watermark
from dwtools.core.names import CURSOR_NAME, find
from dwtools.loading.context import LoadContext
from dwtools.tables import Table
from dwtools.tables.functions import Function


def sources_to_try(load: LoadContext) -> Iterator[tuple[Table, bool]]:
    """Yield the source, and whether it has only the rows from the watermark on. If those will not do, ask again."""
    function = load.source
    if not isinstance(function, Function):
        yield function, False
        return
    if not load.verification:
        function.last_whole_call = None
    rows, is_partial = function.call(_watermark(load))
    if is_partial:
        yield rows, True
        rows, _ = function.call(None)
    if not load.verification:
        function.last_whole_call = rows
    yield rows, False


def _watermark(load: LoadContext) -> Any:
    """Return the cursor value from which the load reads, with its lookback, or None if it reads everything."""
    options = load.options
    position = load.position
    if options.full or options.interval or load.verification or not (position and position.watermark):
        return None
    name = find(options.cursor or CURSOR_NAME, load.target.kept)
    if options.cursor is False or name is None or not load.target.rows:
        return None
    read_at = datetime.fromisoformat(position.state.read_at)
    floor = from_watermark(to_point(position.watermark), options.lookback, read_at, [], load.source.label).floor
    assert floor is not None
    return from_point(floor, load.target.kept[name])
