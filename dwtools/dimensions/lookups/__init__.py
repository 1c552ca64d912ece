"""From natural keys to surrogate keys, for a fact's load and for a dimension's alike.

`members` shows a dimension as facts see it, and `key_lookup` finds the version that each fact points to. When history
changes, `dependents` asks `pending_versions` how the dimension will stand, and has `rekeying` correct the stored keys.
"""
