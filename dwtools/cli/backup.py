"""`dwtools backup`, `verify`, `restore` and `trail`."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

_PLAN = click.option("--plan", default="params/plan.yml", metavar="FILE", help="By default params/plan.yml.")
_KEPT = click.option("--manifest", metavar="FILE", help="The copy of the manifest, or its SHA-256, kept elsewhere.")
_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a summary.")


def _tell(result: Any, as_json: bool, details: Iterable[str]) -> None:
    lines = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in (str(result), *details))
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else "\n".join(lines))
    sys.exit(0 if result.ok else 1)


def _details(result: Any) -> list[str]:
    digest = [f"The manifest's SHA-256: {result.manifest_hash}"] * result.ok
    return [*digest, *(f"  {line}" for line in (*result.problems, *result.notes))]


@click.command()
@click.argument("folder", type=Path, required=False, metavar="[DIR]")
@_PLAN
@click.option("--warehouse", metavar="CONNECTION", help="One database, instead of the plan's warehouse and marts.")
@click.option("--manifest", type=Path, metavar="FILE", help="Also write the manifest here, to keep elsewhere.")
@_JSON
def backup(folder: Path | None, as_json: bool, **options: Any) -> None:
    """Back up the warehouse, its marts and the project to a new folder."""
    from dwtools.jobs.backup import backup

    made = backup(folder, **options)
    _tell(made, as_json, _details(made))


@click.command()
@click.argument("folder", type=Path, metavar="DIR")
@_KEPT
@_JSON
def verify(folder: Path, manifest: str | None, as_json: bool) -> None:
    """Look for any altered, missing or extra byte in a backup."""
    from dwtools.governance.backup.verify import verify_backup

    check = verify_backup(folder, manifest=manifest)
    _tell(check, as_json, _details(check))


@click.command()
@click.argument("folder", type=Path, metavar="DIR")
@click.option("--into", metavar="CONNECTION", help="An empty database for the warehouse, on any engine.")
@click.option("--mart", "marts", nargs=2, multiple=True, metavar="NAME CONNECTION", help="Likewise for a mart.")
@click.option("--project", type=Path, metavar="DIR", help="A new folder for params/ and notebooks/.")
@_KEPT
@_JSON
def restore(folder: Path, marts: Any, as_json: bool, **options: Any) -> None:
    """Verify a backup, and bring it back."""
    from dwtools.governance.backup.restore import restore

    restored = restore(folder, marts=dict(marts), **options)
    _tell(restored, as_json, _details(restored))


@click.command()
@click.argument("warehouse", required=False, metavar="[CONNECTION]")
@_PLAN
@click.option("--head", metavar="HEAD", help="An earlier head, or a backup's manifest, kept elsewhere.")
@click.option("--last", type=click.IntRange(0), default=20, metavar="N", help="How many entries to show: 20.")
@click.option("--html", type=Path, metavar="FILE", help="Also write the result as a page.")
@_JSON
def trail(warehouse: str | None, plan: str, head: str | None, last: int, html: Path | None, as_json: bool) -> None:
    """Show who ran, loaded, corrected or exported what, and check the log for edits."""
    from dwtools.governance.trail import trail
    from dwtools.jobs.plan import read_plan

    found = trail(warehouse or read_plan(plan).warehouse, head=head, last=last)
    if html:
        found.to_html(html)
    rows = [
        (str(e.entry_id), str(e.happened_at)[:19], e.user_name or "", e.action or "", e.table_name or e.run_id or "")
        for e in found.entries
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(["", *map(str.ljust, row, widths), found.what(entry)])
        for row, entry in zip(rows, found.entries, strict=True)
    ]
    kept = [f"The head, to keep elsewhere: {found.head}"] * bool(found.ok and found.head)
    _tell(found, as_json, [*lines, *kept, *found.notes])
