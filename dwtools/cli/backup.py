"""`dwtools backup`, `verify-backup`, `restore` and `trail`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dwtools.cli.shared import json_option, outputs, plan_option, show

if TYPE_CHECKING:
    from dwtools.governance.trail import Trail

_manifest_option = click.option(
    "--manifest", metavar="FILE", help="The copy of the manifest, or its SHA-256, kept elsewhere."
)


def _details(result: Any) -> list[str]:
    lines = []
    if result.ok:
        lines.append(f"The manifest's SHA-256: {result.manifest_hash}")
    lines += [f"  {line}" for line in (*result.problems, *result.notes)]
    return lines


@click.command()
@click.argument("folder", type=Path, required=False, metavar="[DIR]")
@plan_option
@click.option("--warehouse", metavar="CONNECTION", help="One database, instead of the plan's warehouse and marts.")
@click.option("--manifest", type=Path, metavar="FILE", help="Also write the manifest here, to keep elsewhere.")
@json_option
def backup(folder: Path | None, as_json: bool, **options: Any) -> None:
    """Back up the warehouse, its marts and the project."""
    from dwtools.governance.backup.backup import backup

    made = backup(folder, **options)
    show(made, _details(made), as_json)


@click.command()
@click.argument("folder", type=Path, metavar="DIR")
@_manifest_option
@json_option
def verify_backup(folder: Path, manifest: str | None, as_json: bool) -> None:
    """Look for any altered, missing or extra byte in a backup."""
    from dwtools.governance.backup.verify import verify_backup

    check = verify_backup(folder, manifest=manifest)
    show(check, _details(check), as_json)


@click.command()
@click.argument("folder", type=Path, metavar="DIR")
@click.option("--into", metavar="CONNECTION", help="An empty database for the warehouse, on any engine.")
@click.option("--mart", "marts", nargs=2, multiple=True, metavar="NAME CONNECTION", help="Likewise for a mart.")
@click.option("--project", type=Path, metavar="DIR", help="A new folder for params/ and notebooks/.")
@_manifest_option
@json_option
def restore(folder: Path, marts: Any, as_json: bool, **options: Any) -> None:
    """Verify a backup, and bring it back."""
    from dwtools.governance.backup.restore import restore

    restored = restore(folder, marts=dict(marts), **options)
    show(restored, _details(restored), as_json)


@click.command()
@click.argument("warehouse", required=False, metavar="[CONNECTION]")
@plan_option
@click.option("--head", metavar="HEAD", help="An earlier head, or a backup's manifest, kept elsewhere.")
@click.option("--last", type=click.IntRange(0), default=20, metavar="N", help="How many entries to show: 20.")
@outputs
def trail(warehouse: str | None, plan: str, head: str | None, last: int, html: Path | None, as_json: bool) -> None:
    """Show who did what, and check the log for edits."""
    from dwtools.governance.trail import trail
    from dwtools.plans.plan import read_plan

    found = trail(warehouse or read_plan(plan).warehouse, head=head, last=last)
    lines = _entry_lines(found)
    if found.ok and found.head:
        lines.append(f"The head, to keep elsewhere: {found.head}")
    show(found, [*lines, *found.notes], as_json, html)


def _entry_lines(found: "Trail") -> list[str]:
    """Return a line for each entry of a trail, in aligned columns."""
    rows = []
    for entry in found.entries:
        when = str(entry.happened_at)[:19]
        subject = entry.table_name or entry.run_id or ""
        rows.append((str(entry.entry_id), when, entry.user_name or "", entry.action or "", subject))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", *map(str.ljust, row, widths), found.what(entry)])
        for row, entry in zip(rows, found.entries, strict=True)
    ]
