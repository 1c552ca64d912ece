"""Finding the table among the rows of a text file or a sheet: its header, and the rows that are no data.

`header.find_layout` looks at the first rows, and `trimming.trim` at all of them.
"""
