"""Drop folders: each file is loaded, verified and then archived."""
