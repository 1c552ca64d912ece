"""Drop folders: each file is loaded, verified and then archived.

Start with `FolderLoader.run` in `loading.py`. `folder.py` is the folder on disk, `idle.py` the load of an empty one,
and `late_writes.py` deals with archived files that have changed since their load.
"""
