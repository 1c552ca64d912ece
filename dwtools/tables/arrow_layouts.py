"""Arrow's other layouts of the same values: dictionaries, views and run-end encoding, at any depth.

Arrow can cast only some of them, and DuckDB can read only some, so they are unpacked before either is asked.
"""

import pyarrow as pa
import pyarrow.compute as pc

_UNPACKED_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def plain_type(type: pa.DataType) -> pa.DataType:
    """Return the type that `unpacked` gives to values of this type."""
    if pa.types.is_dictionary(type) or pa.types.is_run_end_encoded(type):
        return plain_type(type.value_type)
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(plain_type(field.type)) for field in type])
    if pa.types.is_map(type):
        return pa.map_(plain_type(type.key_type), plain_type(type.item_type))
    if _is_list(type):
        return pa.large_list(plain_type(type.value_type))
    return _UNPACKED_VIEWS.get(type, type)


def unpacked(values: pa.Array) -> pa.Array:
    """Return the same values in Arrow's plain layout."""
    type = values.type
    goal = plain_type(type)
    if type == goal:
        return values
    if pa.types.is_dictionary(type):
        return unpacked(values.dictionary).take(values.indices)
    if pa.types.is_run_end_encoded(type):
        return unpacked(values.values).take(_run_numbers(values))
    if pa.types.is_struct(type):
        parts = [unpacked(values.field(i)) for i in range(type.num_fields)]
        return pa.StructArray.from_arrays(parts, fields=list(goal), mask=values.is_null())
    if pa.types.is_map(type):
        entries = pa.struct([type.key_field, type.item_field])
        lists = unpacked(values.view(pa.list_(pa.field("entries", entries, nullable=False))))
        keys, items = lists.values.flatten()
        return pa.MapArray.from_arrays(lists.offsets.cast(pa.int32()), keys, items, mask=values.is_null())
    if _is_list(type):
        return pa.LargeListArray.from_arrays(_offsets(values), unpacked(values.flatten()), mask=values.is_null())
    return values.cast(goal)


def _is_list(type: pa.DataType) -> bool:
    return isinstance(
        type, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def _offsets(lists: pa.Array) -> pa.Array:
    """Return where each list starts among the flattened values, and where the last one ends."""
    lengths = pc.list_value_length(lists).fill_null(0).cast(pa.int64())
    return pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(lengths)])


def _run_numbers(values: pa.RunEndEncodedArray) -> pa.Array:
    """Return the number of each value's run. Arrow decodes runs of integers, but not those of every type."""
    numbers = pa.arange(0, len(values.run_ends))
    runs = pa.RunEndEncodedArray.from_arrays(values.run_ends, numbers)
    return pc.run_end_decode(runs.slice(values.offset, len(values)))
