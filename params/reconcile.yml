# Parameters of notebooks/reconcile.ipynb.
table: invoices
repair: false
