"""Distributing datasets to the workspaces of clients."""
