"""CSV files: their dialect, their splitting into fields, and their damaged rows."""
