"""Mail about runs, and escalation. None of it needs the plan or the warehouse, since those may be what is wrong."""
