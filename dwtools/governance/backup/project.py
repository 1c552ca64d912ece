"""The project's parameters and notebooks, less any password that is written in them."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dwtools.config.project import read_yaml
from dwtools.core.errors import ConfigError
from dwtools.governance.backup.manifest import PROJECT, Manifest

FOLDERS = ("params", "notebooks")
_SCRATCH = {".ipynb_checkpoints", "__pycache__"}
_TEXT_BYTES = 2**26

# Each pattern gives what stands before a secret. A variable, or a mask, is no secret.
_REFERENCE = r"(?:\$?\{\w+\}|\*\*\*)"
_NAME = r"\w*(?:password|passwd|pwd|secret|token)"
_LOGIN = rf"(://[^\s:/]*:)(?!{_REFERENCE}@)"
_ANYWHERE = [
    rf"""{_LOGIN}(?!\d+/[^\s@]*[\s"'])\S+(?=@)""",
    rf"""((?:[?&;]|%3B){_NAME}(?:=|%3D))(?!{_REFERENCE}(?![^\s;&"',}}]))(?:\{{.*?\}}|[^\s;&"']+)""",
    rf"""(\b{_NAME}["']?\]?\s*[=:]\s*(["']))(?!(?:{_REFERENCE}|text)\2)(?:\\.|(?!\2).)+(?=\2)""",
]
_SETTING = rf"""(?m)(^(?:export )?{_NAME} *= *)(?!{_REFERENCE}\s*$|["'])\S[^\r\n]*"""
_IN_YAML = rf"""(\b\w*(?:password|passwd|pwd): +)(?!["'#]|(?:{_REFERENCE}|text) *(?:[,}}#\r\n]|$))[^\s][^\r\n}}]*"""


def copy_project(root: Path, more: Sequence[Path], into: Path) -> tuple[list[str], list[str]]:
    """Returns the files in which a password was masked, and what was left out."""
    masked, left_out = [], []
    for path in dict.fromkeys([*(path for name in FOLDERS for path in _files(root / name)), *more]):
        if not path.is_relative_to(root) or not path.is_file():
            left_out.append(f"Left out, since it is not a file within the project: {path}.")
            continue
        name = path.relative_to(root).as_posix()
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, into / name)
        if _mask(into / name):
            masked.append(name)
    return masked, left_out


def restore_project(folder: Path, manifest: Manifest, into: Path) -> None:
    for name in manifest.files:
        if name.startswith(f"{PROJECT}/"):
            path = into / name.removeprefix(f"{PROJECT}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, path)


def _files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if path.name not in _SCRATCH:
            yield from _files(path) if path.is_dir() and not path.is_symlink() else [path]


def _mask(path: Path) -> bool:
    if path.stat().st_size > _TEXT_BYTES:
        return False
    before = path.read_bytes()
    if b"\0" not in before:
        path.write_bytes(_masked_file(before.decode(errors="surrogateescape"), path).encode(errors="surrogateescape"))
    if path.match("connections*.yml"):
        _mask_connections(path)
    return path.read_bytes() != before


def _masked_file(text: str, path: Path) -> str:
    if path.suffix == ".ipynb":
        with suppress(ValueError):
            masked = _masked(notebook := json.loads(text))
            return text if masked == notebook else json.dumps(masked, indent=1) + "\n"
    if path.suffix in (".yml", ".yaml"):
        return re.sub(_IN_YAML, r'\1"***"', _masked(text), flags=re.I)
    return str(_masked(text if path.suffix == ".py" else re.sub(_SETTING, r"\1***", text, flags=re.I)))


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _masked(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    for pattern in _ANYWHERE if isinstance(value, str) else ():
        value = re.sub(pattern, r"\1***", value, flags=re.I)
    return value


def _mask_connections(path: Path) -> None:
    """There a password may hold spaces or be folded over lines, which shows only once the file is parsed."""

    def masked(text: str) -> str:
        return str(_masked(re.sub(rf"(://[^\s:/]*:)(?!{_REFERENCE}@[^@]*$).+(?=@)", r"\1***", text, flags=re.S)))

    try:
        named = read_yaml(path)
    except ConfigError:
        lines = path.read_bytes().decode(errors="surrogateescape").split("\n")
        path.write_bytes("\n".join(map(masked, lines)).encode(errors="surrogateescape"))
        return
    if (text := json.dumps(named, indent=1, default=str)) != (clean := "\n".join(map(masked, text.split("\n")))):
        path.write_text(clean + "\n", encoding="utf-8")  # JSON is YAML
