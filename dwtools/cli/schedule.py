"""`dwtools schedule`."""

from datetime import date
from pathlib import Path

import click


@click.command()
@click.argument("name", default="nightly")
@click.option("--at", default="02:00", metavar="HH:MM", help="When, by this machine's clock. By default 02:00.")
@click.option("--systemd", is_flag=True, help="Print services and timers instead.")
@click.option("--env-file", type=Path, metavar="FILE", help="The secrets. By default ~/.config/dwtools/PROJECT.env.")
def schedule(name: str, at: str, systemd: bool, env_file: Path | None) -> None:
    """Print the crontab lines that run NAME, by default nightly, every day."""
    from dwtools.jobs.schedule import Schedule

    daily = Schedule.of(name, at, env_file, date.today())
    click.echo(daily.systemd() if systemd else daily.crontab(date.today()))
