"""Feather, which is Arrow's own file format."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from dwtools.core.errors import DataError
from dwtools.core.progress import track
from dwtools.dialects import Workspace
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.pandas_metadata import PandasLayout
from dwtools.tables.frame import stage_arrow
from dwtools.tables.staged import Staged

_MARK = b"ARROW1"


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    with pa.OSFile(str(path)) as file:
        if file.read(len(_MARK)) != _MARK:
            raise DataError(f"{path.name} is not in Feather's second version, the only one that is read. Save it so.")
        reader = pa.ipc.open_file(file)
        layout = PandasLayout(reader.schema, reader.count_rows())
        batches = layout.batches(map(reader.get_batch, range(reader.num_record_batches)))
        staged = stage_arrow(workspace, path.name, layout.schema, track(batches, f"Reading {path.name}"))
    return replace(staged, facts={"format": "Feather"})
