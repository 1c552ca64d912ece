"""Held rows: those that cannot load wait in `dw_suspended`, and are tried again.

Start with `state.py`, which has the values that a load's steps hand on. A load then uses the modules in this order:

    corrections.py    a steward's corrections, from the ledger and from a workbook
    review.py         which held rows get new tries, and which stay rejected
    carrying.py       which held rows the fresh ones replace, and which live on
    retry.py          bringing those that live on back into the batch
    uncorrected.py    which rows a dimension goes on holding as past states
    holding.py        the rows that are held afterwards, and the changes to the ledger
    counts.py         what a load's result says of all this

`ledger_rows.py` describes a row of `dw_suspended`, `held_row.py` is what users see of one, and `dropping.py` is
`dw.drop_held`.
"""
