"""Files as tables."""

import os
from collections.abc import Sequence
from typing import Any

from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError
from dwtools.places import RemotePath, path_at
from dwtools.tables.files.file import File, Named, control_files, reading_file
from dwtools.tables.files.file_set import Files, files_at
from dwtools.tables.files.options import FileOptions

__all__ = ["File", "Files", "Named", "control_files", "read", "reading_file"]


def read(path: Named | Sequence[Named], **options: Any) -> File:
    """Return a file as a table: CSV, fixed width, JSON, XML, Excel, Parquet, Feather, SAS, SPSS, Stata or Access.

    Args:
        path: A file, a pattern, a list of files or a folder of Parquet parts. It may be a URL or connection:path.
        types: The types of some columns, such as {"zip": "text"}. A value is never rounded to fit.
        format: Such as "csv", "json" or "excel", if the file's name does not tell.
        member: The file to read in a zip archive that has several, or a pattern such as "claims_*.csv".
        passphrase: "${NAME}", for the environment variable that unlocks a zip archive or a PGP key.
        control: The suffix or name of a control file that must be there, True for any usual one, or False for none.
        control_totals: The columns whose totals a trailer or a control file states.
        counts_header: Whether a control file's count of rows includes the header.
        records: The dotted way to the rows of a JSON or XML document, such as "entry.resource".
        encoding: Any that Python knows. Unicode and Windows-1252 need not be named.
        delimiter: What stands between fields. Comma, semicolon, tab and bar need not be named.
        quote: The character around fields, or "" if quotes are ordinary characters.
        escape: The character, such as a backslash, that stands before a quote or itself in a value.
        short_rows: "pad" if a row with too few fields only leaves off its last ones.
        nulls: What stands for no value, such as ["NULL", "NA"], in every column or by column.
        header: The line of the column names, counting from 1, a list of such lines, or False if there are none.
        first_row: The line on which the data starts.
        footer: How many last rows to leave out. With 0, every row is data.
        positions: For fixed width, each column's first and last character, counting from 1.
        sheet: A workbook's sheet. By default the first visible one that holds anything. For Access, the table.
        error_cells: "null" reads a workbook's #N/A and other errors as NULL. By default their rows are held.
        date_order: "dmy" or "mdy", for dates such as 01/02/2024.
        date_format: A strptime format, or several, for dates in any other spelling.
        first_year: With %y in date_format, the earliest year that two digits can mean.
        decimal: The decimal mark, "." or ",".
    """
    if isinstance(path, list | tuple):
        return Files.listed(path, FileOptions.check("The files", options))
    if not isinstance(path, str | os.PathLike | RemotePath):
        raise ConfigError(f"dw.read takes a path or a list of paths, and not a {type(path).__name__}.")
    located = path_at(path)
    return files_at(located, FileOptions.check(hide_passwords(located.name), options))
