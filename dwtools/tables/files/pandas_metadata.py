"""What pandas keeps in a file's metadata and not in its columns, so that the file reads as its frame does."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

_UNNAMED_INDEX = "__index_level_"
_SHOWN_AS_TEXT = ("period[", "interval[")


class PandasLayout:
    """The columns of a frame, from those of its file.

    A named index comes first, even if it is evenly spaced and so was stored as a range. An unnamed one is left out.
    """

    def __init__(self, stored: pa.Schema, rows: int) -> None:
        metadata = _metadata(stored)
        indexes = metadata.get("index_columns", [])
        self._ranges = dict(_named_ranges(indexes, stored.names, rows))
        self._dtypes = {
            column["field_name"]: column["numpy_type"]
            for column in metadata.get("columns", [])
            if str(column.get("numpy_type")).startswith(_SHOWN_AS_TEXT) and column.get("field_name") in stored.names
        }
        kept = [i for i, name in enumerate(stored.names) if not name.startswith(_UNNAMED_INDEX)]
        self._places = sorted(kept, key=lambda i: stored.names[i] not in indexes)
        fields = [pa.field(name, pa.int64()) for name in self._ranges]
        for field in map(stored.field, self._places):
            fields.append(pa.field(field.name, pa.large_string()) if field.name in self._dtypes else field)
        self.is_as_stored = fields == list(stored)
        self.schema = stored if self.is_as_stored else pa.schema(fields)

    def batches(self, stored: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        if self.is_as_stored:
            yield from stored
            return
        start = 0
        for batch in stored:
            parts = (numbers[start : start + len(batch)] for numbers in self._ranges.values())
            columns = [pa.arange(part.start, part.stop, part.step) for part in parts]
            columns += [self._values(batch, place) for place in self._places]
            yield pa.record_batch(columns, self.schema)
            start += len(batch)

    def _values(self, batch: pa.RecordBatch, place: int) -> pa.Array:
        dtype = self._dtypes.get(batch.schema.names[place])
        if dtype is None:
            return batch.column(place)
        import pandas as pd

        values = pd.Series(pd.api.types.pandas_dtype(dtype).__from_arrow__(batch.column(place)))
        return pa.array(values.astype("str"), pa.large_string(), from_pandas=True)


def _metadata(schema: pa.Schema) -> dict[str, Any]:
    try:
        return dict(schema.pandas_metadata or {})
    except (ValueError, TypeError):  # another program's, which is no JSON object
        return {}


def _named_ranges(indexes: Iterable[Any], names: list[str], rows: int) -> Iterator[tuple[str, range]]:
    """Yield each index that has a name of its own. One of another length is that of a frame before it was cut."""
    for index in indexes:
        if isinstance(index, dict) and index.get("name") is not None and str(index["name"]) not in names:
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == rows:
                yield str(index["name"]), numbers
