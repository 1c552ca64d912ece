"""The one row encoding, and hashes of it."""
