"""What to give cron or systemd, so that it runs this project with this interpreter."""

import getpass
import hashlib
import os
import re
import shlex
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

from dwtools.config.connections import variables_in
from dwtools.config.project import project_root
from dwtools.core.errors import ConfigError
from dwtools.execution.notebook_files import find_notebook
from dwtools.mail.settings import (
    Deadline,
    Settings,
    environment,
    file_name,
    read_settings,
    settings_file,
    time_of_day,
)

_CRON_CHARACTERS = 998  # Debian's cron takes no longer command


@dataclass(frozen=True)
class Schedule:
    """A notebook's daily run, and the watch on its deadline."""

    name: str
    at: time
    deadline: Deadline | None
    root: Path
    secrets: Path  # a file of environment variables

    @classmethod
    def of(cls, name: str, at: str, secrets: Path | None, today: date) -> "Schedule":
        root = project_root()
        name = name.removesuffix(".ipynb")
        if not (root / "params").is_dir():
            raise ConfigError(f"{root} has no params folder. Run this in the project's folder.")
        find_notebook(root, name)
        try:
            start = time_of_day(at)
        except ValueError:
            raise ConfigError(f"--at {at!r} is not a time of day. Write it as 02:00.") from None
        settings = read_settings()
        deadline = settings.deadline if settings and settings.notebooks[0] == name else None
        if settings and deadline:
            _check_window(settings, deadline, start, today)
        # Outside the project, so that neither git nor a backup takes it.
        secrets = secrets or Path.home() / ".config" / "dwtools" / file_name(_slug(root.name), "env")
        return cls(name, start, deadline, root, Path(os.path.expanduser(secrets)).absolute())  # noqa: PTH111

    def crontab(self, today: date) -> str:
        lines = [*self._notes, f"{self.at.minute} {self.at.hour} * * * {self._for_cron('run', self.name)}"]
        if self.deadline:
            # Not every cron knows time zones. `watch` is harmless at the hour that is not the deadline's that day.
            local = [self.deadline.on(day).astimezone() for day in _year_from(today)]
            minutes = ",".join(map(str, sorted({each.minute for each in local})))
            hours = ",".join(map(str, sorted({each.hour for each in local})))
            lines += [f"# The deadline, {self.deadline}.", f"{minutes} {hours} * * * {self._for_cron('watch')}"]
        return "\n".join(lines)

    def units(self) -> dict[str, str]:
        """Return systemd's files, by name."""
        folder = f"{_slug(self.root.name)}-{hashlib.sha256(bytes(self.root)).hexdigest()[:4]}"
        stem = "-".join(filter(None, ["dwtools", folder, _slug(environment() or ""), _slug(self.name)]))
        files = self._service_and_timer(stem, f"{self.at:%H:%M}", "run", self.name)
        if self.deadline:
            files |= self._service_and_timer(f"{stem}-watch", str(self.deadline), "watch")
        return files

    def systemd(self) -> str:
        units = self.units()
        timers = " ".join(name for name in units if name.endswith(".timer"))
        head = [*self._notes, f"# Save each file, then: systemctl daemon-reload && systemctl enable --now {timers}"]
        return "\n\n".join(["\n".join(head), *(f"# /etc/systemd/system/{n}\n{text}" for n, text in units.items())])

    def check_secrets(self) -> list[str]:
        """Return warnings that the file of secrets lacks a variable or that anyone can read it.

        A scheduler has none of the shell's variables, and without the mail's nobody would hear of that.
        """
        files = [self.root / "params" / file_name("connections", "yml"), settings_file()]
        needed = dict.fromkeys(name for file in files for name in variables_in(file))
        try:
            text = self.secrets.read_text(errors="replace")
            is_public = os.name != "nt" and bool(self.secrets.stat().st_mode & 0o007)
        except OSError:
            text = ""
            is_public = False
        lacking = [name for name in needed if not re.search(rf"(?m)^\s*(export +)?{name}=", text)]
        warnings = []
        if lacking:
            warnings.append(
                f"The job needs {', '.join(lacking)}, which {self.secrets} does not set. Add a line for each."
            )
        if is_public:
            warnings.append(f"Anyone can read {self.secrets}. Close it with chmod 600.")
        return warnings

    @property
    def _log(self) -> str:
        return f"reports/{file_name('schedule', 'log')}"

    @property
    def _notes(self) -> list[str]:
        return [
            f"# Put secrets in {self.secrets} (chmod 600), as lines of NAME='value'.",
            f"# Output goes to {self.root / self._log}.",
        ]

    def _script(self, *arguments: str) -> str:
        """Return one line for sh that runs dwtools.

        What sh says of a faulty file of secrets would quote it, and so is dropped.
        """
        log = _quote(self._log)
        secrets = _quote(str(self.secrets))
        env = environment()
        commands = [
            f"cd {_quote(str(self.root))} || exit 2",
            f"(umask 077; mkdir -p reports; touch {log}) && exec >>{log} 2>&1",
            "date",
            "set -a",
            f"test ! -e {secrets} || command . {secrets} 2>/dev/null || echo 'The file of secrets is faulty.'",
        ]
        if env:
            commands.append(f"DWTOOLS_ENV={_quote(env)}")
        commands.append("exec " + " ".join(map(_quote, [sys.executable, "-P", "-m", "dwtools", *arguments])))
        script = "; ".join(commands)
        if re.search(r"[\x00-\x1f\x7f]", script):
            raise ConfigError("A path here holds a line break or the like, which schedulers cannot take. Rename it.")
        return script

    def _for_cron(self, *arguments: str) -> str:
        command = self._script(*arguments).replace("%", r"\%")
        if len(command.encode(errors="replace")) > _CRON_CHARACTERS:
            raise ConfigError(
                f"The command is over cron's {_CRON_CHARACTERS} characters. Shorten paths, or use systemd."
            )
        return command

    def _service_and_timer(self, stem: str, when: str, *arguments: str) -> dict[str, str]:
        script = self._script(*arguments).translate(str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"}))
        unit = f"[Unit]\nDescription=dwtools {' '.join(map(_slug, arguments))} for {_slug(self.root.name)}"
        service = [
            f"{unit}\nWants=network-online.target\nAfter=network-online.target",
            # KillMode lets the runner hear of a stop before its kernel does, so that it still reports.
            f'[Service]\nType=oneshot\nUser={getpass.getuser()}\nKillMode=mixed\nExecStart=/bin/sh -c "{script}"',
        ]
        timer = [unit, f"[Timer]\nOnCalendar=*-*-* {when}\nPersistent=true", "[Install]\nWantedBy=timers.target"]
        return {f"{stem}.service": "\n\n".join(service), f"{stem}.timer": "\n\n".join(timer)}


def _check_window(settings: Settings, deadline: Deadline, at: time, today: date) -> None:
    """Refuse a start that would be too early to count for the deadline on any day of the year."""
    starts = [datetime.combine(day, at).astimezone(UTC) for day in _year_from(today)]
    if any(deadline.next(start) - start > settings.window for start in starts):
        raise ConfigError(
            f"A run at {at:%H:%M} would not count for the deadline of {deadline}, whose window opens "
            f"{settings.window / timedelta(hours=1):g} hours before it. "
            f"Choose another --at, or widen window in params/{settings_file().name}."
        )


def _year_from(today: date) -> list[date]:
    return [today + timedelta(days) for days in range(366)]


def _quote(word: str) -> str:
    """Quote a word for sh. No backslash is left before another, or before a %, since crons differ on those."""
    return shlex.quote(word).replace("\\", "\\''")


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:60]
