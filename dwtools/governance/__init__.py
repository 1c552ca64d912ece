"""Backups, and answers for an auditor."""
