"""How a plan narrows a big table's nightly verification."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator

from dwtools.config.options import Names, Options

Day = Literal["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
DAYS = get_args(Day)


class Narrowing(Options):
    columns: Names = ()  # compared beside the key
    transient: Names = ()  # compared with the stored snapshot of hashes
    snapshot_day: Annotated[Day, BeforeValidator(lambda day: str(day).lower())] = "sunday"
