# Parameters of notebooks/propagate.ipynb. Beside `from`, an entry's fields are the keyword arguments of dw.propagate.
files:
  reports/outgoing/invoices.csv:
    from: params/example/invoices.csv
    delimiter: ";"
    decimal: ","
    date_format: "%d.%m.%Y"
    columns: {Invoice: cp__invoice_id, Customer: customer, Amount: price, Date: x__timestamp}
    totals: Amount
  reports/outgoing/invoices.dat:
    from: params/example/invoices.csv
    encoding: ascii
    columns:
      RECORD: {value: D, width: 1}
      INVOICE: {from: cp__invoice_id, width: 8, pad: "0"}
      CUSTOMER: {from: customer, width: 24}
      AMOUNT: {from: price, width: 9, pad: "0", decimals: 2, implied: true, sign: leading}
      DATE: {from: x__timestamp, width: 8, date_format: "%Y%m%d"}
    totals: AMOUNT
