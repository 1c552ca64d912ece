"""How each table of a run fared, and the verdict on the whole run.

`outcome` builds a table's outcome, from a ledger (`from_ledger`) or from the journal (`from_journal`). `record` holds
all that is known of a run. From that, `rules` judges it, `wording` words the verdict, `commands` gives
the commands to suggest, and `summary` presents all three. `runs.conclude` takes a run through these steps.
"""
