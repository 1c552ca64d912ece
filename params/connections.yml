# A name, then a SQLAlchemy URL or a database file. Write passwords as ${A_VARIABLE}.
# ehr: postgresql://etl:${EHR_PASSWORD}@db.example.org/ehr
warehouse: warehouse.duckdb
