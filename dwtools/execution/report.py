"""A run's page, and the index of them all."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import mistune
import nh3
from filelock import FileLock
from markupsafe import Markup

from dwtools.core.address import hide_passwords
from dwtools.core.files import private_folder, replacing
from dwtools.display import write_page
from dwtools.execution.execute import UNREPORTED
from dwtools.ledger.ledger import now
from dwtools.ledger.runs import new_run_id
from dwtools.verdict.rules import selects_every_table
from dwtools.verdict.summary import RunSummary

_markdown = mistune.create_markdown(escape=False, plugins=["table", "strikethrough"])
_FACTS = re.compile(r'<meta name="dwtools-run" content="([^"]*)">')


def page_name(name: str, run_id: str) -> str:
    return f"{Path(name).name}-{run_id}.html"


def write(page: Path, name: str, summary: RunSummary, notebook: Any | None) -> None:
    facts = {"name": name, "verdict": summary.verdict, "status": summary.exit_status, "seconds": summary.seconds}
    facts["started"] = summary.started_at.isoformat(" ")
    facts |= {"run_id": summary.run_id, "environment": summary.environment, "finished": is_whole(summary)}
    facts["plan"] = summary.plan
    facts["pending"] = bool(summary.problem) and not summary.seconds and not summary.is_refused
    blocks = [block for cell in notebook.cells for block in _blocks(cell)] if notebook else []
    grouped = groupby(blocks, key=lambda block: block[0] == "code")
    blocks = [
        b for is_code, run in grouped for b in ([("code", "\n\n".join(text for _, text in run))] if is_code else run)
    ]
    encoded = base64.b64encode(json.dumps(facts).encode()).decode()
    write_page(page, f"{name}: {summary.verdict}", "report", name=name, result=summary, blocks=blocks, facts=encoded)
    with FileLock(page.with_name(".index.lock"), mode=0o660):
        write_page(
            page.with_name("index.html"),
            "Runs",
            "index",
            runs=sorted(runs(page.parent), key=lambda r: r["started"])[::-1],
        )


def refused(folder: Path, name: str, error: Exception, plan: str) -> None:
    """A night that could not start gets a page too, or the latest would be an earlier night's."""
    summary = RunSummary(new_run_id(), now(), 0, (), problem=hide_passwords(str(error)), is_refused=True, plan=plan)
    with suppress(OSError):  # the refusal matters more
        write(private_folder(folder) / page_name(name, summary.run_id), name, summary, None)


def is_whole(summary: RunSummary) -> bool:
    """Whether the run reached its end, and left out no table but those that the plan disables."""
    return not summary.problem and selects_every_table(summary)


def add_warnings(page: Path, warnings: list[str]) -> None:
    """Put under the verdict what went wrong after the page was written."""
    box = Markup('\n<div class="box warn">{}</div>').format(Markup().join(map(Markup("<p>{}</p>").format, warnings)))
    html = page.read_text(encoding="utf-8").replace("</header>", f"</header>{box}", 1)
    with replacing(page) as draft:
        draft.write_text(html, encoding="utf-8")


def runs(folder: Path) -> Iterator[dict[str, Any]]:
    """Each page carries its own facts, so deleting old reports needs no other care."""
    for page in folder.glob("*.html"):
        # It may be another account's, or damaged, or deleted just now.
        with suppress(OSError, ValueError), page.open(encoding="utf-8", errors="replace") as file:
            if found := _FACTS.search(file.read(2048) + file.readline()):
                yield json.loads(base64.b64decode(found[1])) | {"page": page.name}


def _blocks(cell: Any) -> Iterator[tuple[str, str]]:
    tags = cell.metadata.get("tags", ())
    if cell.cell_type == "markdown" and not {UNREPORTED, "papermill-error-cell-tag"} & set(tags):
        yield "html", _inert(str(_markdown(cell.source)))
    if cell.cell_type != "code":
        return
    if UNREPORTED not in tags:
        yield "code", hide_passwords(cell.source)
    stream = ""
    for output in cell.outputs:
        if output.output_type == "stream" and UNREPORTED not in tags:
            stream += output.text
        elif output.output_type == "error" or UNREPORTED not in tags:
            if stream:
                yield "text", _plain(stream)
            stream = ""
            yield _output(output)
    if stream:
        yield "text", _plain(stream)


def _output(output: Any) -> tuple[str, str]:
    if output.output_type == "error":
        return "error", _plain("\n".join(output.traceback))
    data = output.data
    for kind in ("image/png", "image/jpeg"):
        if kind in data:
            return "image", f"data:{kind};base64,{data[kind].strip()}"
    if "image/svg+xml" in data:
        return "image", "data:image/svg+xml;base64," + base64.b64encode(data["image/svg+xml"].encode()).decode()
    if "text/html" in data or "text/markdown" in data:
        return "html", _inert(data.get("text/html") or str(_markdown(data.get("text/markdown", ""))))
    return "text", _plain(data.get("text/plain", ""))


def _plain(text: str) -> str:
    """Text as a terminal would leave it: no colour codes, and only the last state of a line that was redrawn."""
    return hide_passwords(re.sub(r"\x1b\[[\d;]*[A-Za-z]|(?m:^[^\n]*\r(?!\n))", "", text))


def _inert(html: str) -> Markup:
    """HTML from a cell, with nothing left in it that runs or fetches."""

    def only_embedded(tag: str, attribute: str, value: str) -> str | None:
        return value if value.startswith("data:image/") == (attribute == "src") else None

    attributes = {**nh3.ALLOWED_ATTRIBUTES, "*": {"class", "title", "hidden", "style"}}
    attributes |= {"meter": {"value"}, "details": {"open"}}
    return Markup(
        nh3.clean(
            html,
            tags=nh3.ALLOWED_TAGS | {"meter"},
            attributes=attributes,
            attribute_filter=only_embedded,
            filter_style_properties={"left", "width", "height"},  # which place a bar
            url_schemes={"data", "http", "https", "mailto"},
        )
    )
