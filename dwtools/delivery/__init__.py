"""Handing data on: to workspaces, and as files."""
