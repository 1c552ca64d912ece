# The tables to load. An entry's fields are the keyword arguments of dw.load.
warehouse: warehouse
tables:
  invoices: {from: params/example/invoices.csv}
  # visits: {from: "ehr:visits", key: id, cursor: updated_at}
  # payers: {from: incoming/payers.csv, key: id, missing: delete}
