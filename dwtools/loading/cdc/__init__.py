"""Change data capture: turning a batch of events into the rows that they leave.

Start with `fold` in `compaction.py`, which a plain load calls. It uses `key_changes.py` and `events.py` to fill in or
hold the events that lack values, and `positions.py` for what the table knows of earlier ones. `waiting_changes.py` runs
before a full load. Reading the events is the job of `dwtools.capture`.
"""
