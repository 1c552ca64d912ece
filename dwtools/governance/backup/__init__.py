"""Backups: a folder of Parquet files, the project, and a manifest of their hashes."""
