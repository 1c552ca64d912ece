"""Backups, lineage, and answers for an auditor."""
