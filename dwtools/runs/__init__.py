"""Running a plan: its locks, its queue of tables, and resuming it."""
