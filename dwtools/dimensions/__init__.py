"""Slowly changing dimensions, and the key lookups of the facts that point to them.

An *observation* is what a source showed of one key at one instant. A key's *versions*, which are the dimension's rows,
are a function of its observations, in whatever order those came. The observations of the load in hand are *incoming*,
and those of former loads are *earlier*.

Read the modules in this order:

1. `scd` and `options`: the public function, and what it can be told.
2. `layout` and `tables`: a dimension's columns with their SCD types, and its two tables.
3. `scd_planner`: `ScdPlanner.plan` calls the steps of a load in order. They share the values in `context`.
4. `observations`, `change_detection` and `comparison`: rows become observations, and the new ones are picked out.
5. `scope` and `history_changes`: which keys are affected, and the two ways to change their history. `appending` is the
   quick way, for a change that follows all others. `rebuild_history` handles any change: it reads a key's observations
   (`stored_history`, `observation_store`), works out its versions (`history`), and writes what differs
   (`version_changes`).
6. `dimension_planner` and `lookups/`: how a fact finds its key, and how it is re-keyed when history changes.

Each of the others handles one special case, and can wait until you meet it:

- times: `snapshot_date`, `daylight_saving`, `overtaken`, `retracted`, `redating`
- doubtful loads: `design_check`, `conflicts`, `guards`
- change events, type 4, retyping and renaming: `event_history`, `mini`, `text_conversion`, `renaming`
- reading a history: `as_of`, `timeline`
- other kinds of dimension: `special/`, `hierarchies/`
"""
