"""Running a source-to-target mapping that experts keep in a workbook."""
