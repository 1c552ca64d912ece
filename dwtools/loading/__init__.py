"""The write path, which every load, repair and delivery goes through.

Start with `run_load` in `load.py`, which locks a table and loads it. Then read `pipeline.py`, which calls the modules
of `steps/` in order. These are the values that the steps hand on:

    LoadContext    context.py         what the load was asked, and its table as it found it
    ExtractPlan    extract_plan.py    which columns and rows to read, and what an absent row means
    Conformed      conformed.py       the typed rows, as a `Batch` (batch.py) in which each has its fate
    ChangeSet      changeset.py       the inserts, updates and deletes that a planner has worked out
    LoadPlan       context.py         all that the load would write
    LoadResult     result.py          what the user gets back

A kind of load (`kind.py`) is its options (`options.py`) and a `Planner` (`planner.py`). The plain load is the simplest
example: see `merge_planner.py`, and then `merge.py`.

Each of the other modules has one concern, which the steps call on:

    the table              attempt, target, ownership, schema_evolution, schema_change, unstorable
    the source             splitting, unfinished, renaming, copied_hashes, drop_folder/, cdc/
    vanished columns       vanished, source_columns, stale_reads
    knowing a row again    repeats, text_conversion
    files that come late   tombstones, undated_rows
    bad rows               suspense/, constraint_search, refusals
    bookkeeping            auditing, screen_result, counting, row_hashes, stale_groups
    clusters               pushdown
"""
