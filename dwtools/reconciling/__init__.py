"""Verifying a table against its source, and repairing it.

A verification plans the table's own load over the whole source, and shows that plan as a diff. A repair commits it.
Start with `run_reconcile` in `reconcile.py`, which calls the other modules in this order: `catching_up.py`,
`own_load.py`, `narrowing.py`, `findings.py` and `repair.py`.
"""
