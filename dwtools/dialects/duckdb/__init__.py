"""DuckDB, as a warehouse and as the engine of the workspace."""
