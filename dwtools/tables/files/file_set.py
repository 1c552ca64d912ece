"""The files of a pattern or of a list as one table."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural
from dwtools.dialects import Workspace
from dwtools.places import AnyPath, connected, fetched, path_at
from dwtools.tables.files import parts
from dwtools.tables.files.control import is_control, manifest_of
from dwtools.tables.files.control_text import files_in
from dwtools.tables.files.file import File, Named, control_files, folder_of, is_pattern, reading_file
from dwtools.tables.files.formats import format_of, stated_format
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.patterns import is_like, matching, split_pattern
from dwtools.tables.files.several import stage_together
from dwtools.tables.staged import Staged


class Files(File):
    """The files of a pattern or of a list, as one table."""

    def __init__(self, paths: Sequence[AnyPath], label: str, options: FileOptions) -> None:
        super().__init__(paths[0], None, label, "files", options, is_arrival=False)
        self._paths = paths

    @classmethod
    def matching(cls, pattern: AnyPath, options: FileOptions) -> "Files":
        _, names = split_pattern(pattern)
        shown = "/".join([pattern.parent.name, *names] if len(names) == 1 else names)
        if stated_format(options) or format_of(pattern.name):
            File.named(pattern, None, shown, options, is_arrival=False)
        return cls([pattern], hide_passwords(shown), options)

    @classmethod
    def listed(cls, given: Sequence[Named], options: FileOptions) -> "Files":
        if not given:
            raise ConfigError("The list has no file. Name at least one.")
        files = [files_at(each, options) for each in given]
        label = files[0].label if len(files) == 1 else f"{files[0].label} and {plural(len(files) - 1, 'other')}"
        return cls([file.path for file in files], label, options)

    def with_options(self, changed: Mapping[str, Any]) -> File:
        return Files(self._paths, self.label, self.options.model_copy(update=changed))

    def files(self) -> list[File]:
        found: dict[AnyPath, File] = {}
        with self._errors():
            for path in self._paths:
                for file in self._files_at(path):
                    if found.setdefault(file.path.resolve(), file) is not file:
                        raise ConfigError(f"{self.label} has the file {file.label} twice. Keep one.")
        return list(found.values())

    def _files_at(self, path: AnyPath) -> list[File]:
        if folder_of(path) or not is_pattern(path):
            return [File.at(path, self.options)]
        paths = [each for each in matching(*split_pattern(path)) if not is_control(each.name, self.options)]
        if not paths:
            raise ConfigError(f"No file matches {hide_passwords(str(path))}. Check the path.", option="from")
        self._check_matched(path, paths)
        has_folders = len({each.parent for each in paths}) > 1
        labels = (f"{each.parent.name}/{each.name}" if has_folders else each.name for each in paths)
        pairs = zip(paths, map(hide_passwords, labels), strict=True)
        return [File.named(each, None, label, self.options, is_arrival=False) for each, label in pairs]

    def _check_matched(self, pattern: AnyPath, paths: Sequence[AnyPath]) -> None:
        """Refuse to lose the values of partitions, or a file that a manifest lists."""
        if any(parts.is_parquet(path) and "=" in path.parent.name for path in paths) and is_pattern(pattern.parent):
            raise ConfigError(f"{self.label} would lose the columns in its folders' names. Name the table's folder.")
        if not manifest_of(self.options):
            return
        for folder, first in {path.parent: path for path in paths}.items():
            present = {path.name.lower() for path in paths if path.parent == folder}
            with connected(first):
                listed = [name for each in control_files(first, self.options) for name in files_in(fetched(each))]
            for names in listed:
                alike = [name for name in names if is_like(name, pattern.name)]
                if alike and not present & {name.lower() for name in names}:
                    raise DataError(
                        f"{self.options.control} lists {alike[0]}, which is not there. Run again when it is."
                    )

    def _stamps(self) -> dict[AnyPath, tuple[int, ...]]:
        stamps: dict[AnyPath, tuple[int, ...]] = {}
        for file in self.files():
            with file._errors():
                stamps |= {file.path: ()} | file._stamps()
        return stamps

    def _stage(self, workspace: Workspace, in_place: bool) -> Staged:
        def stage(file: File) -> Staged:
            with file._errors():
                return file.knowing(self.known)._stage(workspace, in_place=False)

        return stage_together(workspace, self.label, (partial(stage, file) for file in self.files()), self.known)


def files_at(given: Named, options: FileOptions) -> File:
    """Return the file or the folder at a path, or else the files of a pattern."""
    path = path_at(given).absolute()
    with reading_file(path, hide_passwords(path.name), "a file"):
        is_several = not folder_of(path) and is_pattern(path)
    return Files.matching(path, options) if is_several else File.at(path, options)
