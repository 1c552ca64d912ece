"""The plan: which tables to load, from where, into which databases and in what order."""
