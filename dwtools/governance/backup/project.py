"""The project's parameters and notebooks, less the passwords that can be recognised in them."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from dwtools.config.yaml_file import read_yaml
from dwtools.core.errors import ConfigError
from dwtools.governance.backup.manifest import PROJECT, Manifest

UNSURE = (
    "A password that nothing marks as one may still be in the project's files, and the rows are as stored. "
    "Keep the backup as private as both."
)
FOLDERS = ("params", "notebooks")
_SCRATCH = {".ipynb_checkpoints", "__pycache__"}
_TEXT_BYTES = 2**26

# Each pattern gives what stands before a secret. A variable, or a mask, is no secret.
_REFERENCE = r"(?:\$?\{\w+\}|\*\*\*)"
_NAME = r"\w*(?:password|passwd|pwd|secret|token)"
_LOGIN = rf"(://[^\s:/]*:)(?!{_REFERENCE}@)"
# A URL up to its password, in any file. What follows the colon must not be a placeholder of code, nor a port.
_PLACEHOLDER = r"\*\*\*@|\$?\{[^}\n]*\}|(?:\$\w+|%[sd]|%\(\w+\)[sd])@|(?-i:\$[A-Z_]+|%[sd])/"
_PORT = r"""\d+(?![;|?#][^\s@="']*@)(?:[\s;|?#\\,"']|/[^\s@]*[\s?,;"'])"""
_WEB_ADDRESS = r"https?://(?:[^\s:/]*:\d+/|[^\s:/]*\.[^\s:/]*:\d+[;|?#])"  # a host and its port
_URL_START = rf"""(?!{_WEB_ADDRESS})[\w+]+://[^\s:/,"'\[]*:(?!{_PLACEHOLDER}|{_PORT})"""
# The password ends at the last @ before the URL's options. Only where the URL's end is known may it hold spaces.
_URL_PASSWORDS = [
    rf"""((["']){_URL_START})(?:\\.|(?!\2)[^\n@\\])+(?:@(?:(?!\2)[^\n@?])*)*(?=@)""",  # all of a quoted text
    rf"""(?m)(^ *[\w-]+: +{_URL_START})[^\n@]+(?:@[^\n@?#]*)*(?=@)""",  # a value in YAML
    rf"""((?<![\w+"']){_URL_START})(?!["'])[^\s@]+(?:@[^\s@?,"']*)*(?=@)""",
]
_IN_SETTINGS = [
    rf"""{_LOGIN}(?!\d+/[^\s@]*[\s"'])\S+(?=@)""",
    rf"""((?:[?&;]|%3B){_NAME}(?:=|%3D))(?!{_REFERENCE}(?![^\s;&"',}}]))(?:\{{.*?\}}|[^\s;&"']+)""",
    rf"""(\b{_NAME}["']?\]?\s*[=:]\s*(["']))(?!(?:{_REFERENCE}|text)\2)(?:\\.|(?!\2).)+(?=\2)""",
]
_IN_YAML = rf"""(\b\w*(?:password|passwd|pwd): +)(?!["'#]|(?:{_REFERENCE}|text) *(?:[,}}#\r\n]|$))[^\s][^\r\n}}]*"""
_SURELY = r"(?!has_|is_)\w*(?:password|passwd|pwd|secret_key|hash_key|api_key)"
_VARIABLE = rf"(?!(old)?pwd$)({_SURELY}|{_NAME})"
_ASSIGNED = r"""["']?\]?\s*(?:: *str *)?[=:]\s*[rb]?"""
_IN_CODE = [
    rf"""(\b{_SURELY}{_ASSIGNED}(["']))(?!(?:{_REFERENCE}|text)\2)(?:\\.|(?!\2).)+(?=\2)""",
    rf"""(\b{_NAME}{_ASSIGNED}(["']))(?!{_REFERENCE}\2)(?:(?!\2)\S){{12,}}(?=\2)""",
    rf"""((?:%env +|%set_env +|export +|! *)(?:{_SURELY}|{_NAME})=|%env +{_SURELY} +)(?![$"'{{*])\S+""",
    rf"""((?:\b(?:host|dbname|user|port)=[^\s,()]+ +|[?&;]){_SURELY}=)(?![$"'{{*%])[^\s;&"']+""",  # a connection string
    rf"""((?:\.login|BasicAuth|\bauth *= *)\([^,()\n]+, *(["']))(?!{_REFERENCE}\2)(?:\\.|(?!\2).)+(?=\2)""",
    r"""(["']Bearer )[\w.~+/=-]{12,}""",
]
_IN_PROPERTIES = r"""(?m)(^[ \t]*[\w.-]*(?:password|passwd|pwd) *[=:] *)(?![$"' ]|\*\*\*)[^\r\n]+"""
_CODE_FILES = (".py", ".sh", ".json", ".toml")
_PROPERTY_FILES = (".properties", ".ini", ".cfg", ".cnf", ".conf")
_SECRET_FILES = (".env*", "*.env", ".pgpass", "pgpass.conf", ".netrc", "*.key", "id_rsa", "id_ecdsa", "id_ed25519")
_JSON_TEXT = r'"(?:[^"\\]|\\.)*"'


def copy_project(root: Path, more: Sequence[Path], into: Path) -> tuple[list[str], list[str]]:
    """Copy the project's files. Return those in which a password was masked, and a note on each that was left out."""
    masked = []
    left_out = []
    for path in dict.fromkeys([*(path for name in FOLDERS for path in _files(root / name)), *more]):
        if not path.is_relative_to(root) or not path.is_file():
            left_out.append(f"Left out, since it is not a file within the project: {path}.")
            continue
        name = path.relative_to(root).as_posix()
        if any(path.match(pattern) for pattern in _SECRET_FILES):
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
    if not folder.is_dir():
        return
    for path in sorted(folder.iterdir()):
        if path.name in _SCRATCH:
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files(path)
        else:
            yield path


def _mask(path: Path) -> bool:
    """Mask the passwords in a file, and return whether it had any."""
    if path.stat().st_size > _TEXT_BYTES:
        return False
    before = path.read_bytes()
    text = before.decode(errors="surrogateescape")
    is_connections = path.match("params/connections*.yml")
    if is_connections or path.match("params/mail.yml") or path.match("params/mail.*.yml"):
        text = re.sub(_IN_YAML, r'\1"***"', _masked(text), flags=re.I)
    elif path.suffix == ".ipynb":
        text = re.sub(_JSON_TEXT, partial(_masked_json, _in_code()), text)
    elif b"\0" not in before:
        text = _masked(text, _patterns_for(path))
    path.write_bytes(text.encode(errors="surrogateescape"))
    if is_connections:
        _mask_connections(path)
    return path.read_bytes() != before


def _patterns_for(path: Path) -> list[str]:
    if path.suffix in _CODE_FILES:
        return _in_code()
    if path.suffix in _PROPERTY_FILES:
        return [*_in_code(), _IN_PROPERTIES]
    return _URL_PASSWORDS


def _masked(text: str, patterns: Sequence[str] = _IN_SETTINGS) -> str:
    for pattern in patterns:
        text = re.sub(pattern, r"\1***", text, flags=re.I)
    return text


def _in_code() -> list[str]:
    """Return the patterns for code. They match any secret in this process's environment that is longer than a word."""
    secrets = [value for name, value in os.environ.items() if re.fullmatch(_VARIABLE, name, re.I) and len(value) > 8]
    of_secrets = [rf"()(?<!\w)(?-i:{re.escape(value)})(?!\w)" for value in secrets]
    return [*of_secrets, *_URL_PASSWORDS, *_IN_CODE]


def _masked_json(patterns: Sequence[str], found: re.Match[str]) -> str:
    """Return a JSON text of a notebook's code or output, masked. It is encoded anew only if it held a password."""
    with suppress(ValueError):
        text = json.loads(found[0])
        clean = _masked(text, patterns)
        if clean != text:
            return json.dumps(clean)
    return found[0]


def _mask_connections(path: Path) -> None:
    """Mask a connections file once more, parsed, since a password there may hold spaces or be folded over lines."""

    def masked(text: str) -> str:
        return _masked(re.sub(rf"(://[^\s:/]*:)(?!{_REFERENCE}@[^@]*$).+(?=@)", r"\1***", text, flags=re.S))

    try:
        named = read_yaml(path)
    except ConfigError:
        lines = path.read_bytes().decode(errors="surrogateescape").split("\n")
        path.write_bytes("\n".join(map(masked, lines)).encode(errors="surrogateescape"))
        return
    text = json.dumps(named, indent=1, default=str)
    clean = "\n".join(map(masked, text.split("\n")))
    if clean != text:
        path.write_text(clean + "\n", encoding="utf-8")  # JSON is YAML
