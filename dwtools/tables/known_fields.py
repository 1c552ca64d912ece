"""What a load or a diff can tell a source about its fields, before it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class KnownFields:
    """It matters to records, which name only the fields that they have, and to a table of several files."""

    key: Sequence[str] = ()
    cursor: str | None = None
    earlier: Sequence[str] = ()  # that earlier files had
    unfilled: Sequence[str] = ()  # those of them that never had a value
    gone: Sequence[str] = ()  # that the user has said files no longer have
    renamed: Mapping[str, str] = field(default_factory=dict)  # each with the name that it is stored under
    may_vanish: Sequence[str] | None = None  # between one file and the next. Outside a load, any may.
    protected: Sequence[str] = ()  # that are hashed or sensitive

    @property
    def needed(self) -> list[str]:
        """The fields that a file with records must have."""
        return [*self.key, self.cursor] if self.cursor else list(self.key)
