"""Facts, the tables that are worked out from them, and the bridges that they point to.

Start with `fact` and `fact_planner`: a fact's load is a plain one whose rows get their keys from `key_pipeline`, which
runs each `lookup` with `dimensions/lookups/`. The other kinds of table build on that:

- accumulating snapshots: `accumulating`, `coalesce`
- periodic snapshots: `periodic`, `periods`, `measures`, `held_keys`
- bridges: `bridge`, `bridge_planner`, `groups`, `owners`, `held_keys`
- aggregates and cubes: `aggregates/`, `measures`
"""
