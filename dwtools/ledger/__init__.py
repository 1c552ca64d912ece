"""The warehouse's own record of runs, loads, watermarks, error events and suspended rows."""
