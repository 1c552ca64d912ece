"""Fixed-width text."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dwtools.core.errors import ConfigError
from dwtools.dialects import Workspace
from dwtools.tables.files import grid
from dwtools.tables.files.decoding import decode
from dwtools.tables.files.layout.trimming import trim
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    if not options.positions:
        raise ConfigError(
            f"{path.name} needs positions=, such as positions={{'code': (1, 7), 'text': (9, None)}}.",
            option="positions",
        )
    spans = [slice(first - 1, last) for first, last in options.positions.values()]
    copy, encoding = decode(path, options.encoding, workspace.folder)

    def records() -> Iterator[grid.Record]:
        with copy.open(encoding="utf-8") as file:
            for number, line in enumerate(file, 1):
                yield grid.Record(number, [line[span].strip(" \n") or None for span in spans])

    layout = grid.Layout(tuple(options.positions), 0, options.first_row or 1)
    staged = trim(workspace, path.name, grid.receive_records(workspace, path.name, layout, records()), layout, options)
    facts = {"format": "fixed width", "encoding": encoding}
    return replace(staged, spelling=grid.spelling_of(options), facts=facts | staged.facts)
