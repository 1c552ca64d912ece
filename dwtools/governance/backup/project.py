"""The project's parameters and notebooks, less the passwords of its connections, its mail and any URL."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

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
# In any file: nothing that could be a port and what follows it, the next field of a row, or code.
_URL_PASSWORD = rf"""(\w://[^\s:/,"']*:)(?!{_REFERENCE}@|\$?\{{|(?:\$\w+|%s|%\(\w+\)s)@|\d+[;|?#\\])[^\s/,"']+(?=@)"""
_IN_SETTINGS = [
    rf"""{_LOGIN}(?!\d+/[^\s@]*[\s"'])\S+(?=@)""",
    rf"""((?:[?&;]|%3B){_NAME}(?:=|%3D))(?!{_REFERENCE}(?![^\s;&"',}}]))(?:\{{.*?\}}|[^\s;&"']+)""",
    rf"""(\b{_NAME}["']?\]?\s*[=:]\s*(["']))(?!(?:{_REFERENCE}|text)\2)(?:\\.|(?!\2).)+(?=\2)""",
]
_IN_YAML = rf"""(\b\w*(?:password|passwd|pwd): +)(?!["'#]|(?:{_REFERENCE}|text) *(?:[,}}#\r\n]|$))[^\s][^\r\n}}]*"""


def copy_project(root: Path, more: Sequence[Path], into: Path) -> tuple[list[str], list[str]]:
    """Returns the files in which a password was masked, and what was left out."""
    masked, left_out = [], []
    for path in dict.fromkeys([*(path for name in FOLDERS for path in _files(root / name)), *more]):
        if not path.is_relative_to(root) or not path.is_file():
            left_out.append(f"Left out, since it is not a file within the project: {path}.")
            continue
        name = path.relative_to(root).as_posix()
        if path.match(".env*") or path.suffix == ".env":
            left_out.append(f"Left out, since it is for secrets: {name}.")
            continue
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
    text = before.decode(errors="surrogateescape")
    is_connections = path.match("params/connections*.yml")
    if is_connections or path.match("params/mail.yml") or path.match("params/mail.*.yml"):
        text = re.sub(_IN_YAML, r'\1"***"', _masked(text), flags=re.I)
    elif b"\0" not in before:
        text = re.sub(_URL_PASSWORD, r"\1***", text)
    path.write_bytes(text.encode(errors="surrogateescape"))
    if is_connections:
        _mask_connections(path)
    return path.read_bytes() != before


def _masked(text: str) -> str:
    for pattern in _IN_SETTINGS:
        text = re.sub(pattern, r"\1***", text, flags=re.I)
    return text


def _mask_connections(path: Path) -> None:
    """There a password may hold spaces or be folded over lines, which shows only once the file is parsed."""

    def masked(text: str) -> str:
        return _masked(re.sub(rf"(://[^\s:/]*:)(?!{_REFERENCE}@[^@]*$).+(?=@)", r"\1***", text, flags=re.S))

    try:
        named = read_yaml(path)
    except ConfigError:
        lines = path.read_bytes().decode(errors="surrogateescape").split("\n")
        path.write_bytes("\n".join(map(masked, lines)).encode(errors="surrogateescape"))
        return
    if (text := json.dumps(named, indent=1, default=str)) != (clean := "\n".join(map(masked, text.split("\n")))):
        path.write_text(clean + "\n", encoding="utf-8")  # JSON is YAML
