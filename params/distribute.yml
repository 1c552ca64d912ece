# Parameters of notebooks/distribute.ipynb. This example delivers the table that the nightly run loads.
warehouse: warehouse
prefix: invoices  # what the datasets' names start with; out_ by default
shared: [invoices]  # it has no x__client_id, and every workspace may see all of it
workspaces:  # a connection, a database file or a schema, then its client id in quotes
  north.: "1"
  south.: "2"
