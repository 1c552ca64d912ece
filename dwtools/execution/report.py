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
from dwtools.ledger.runs import new_run_id
from dwtools.verdict.rules import selects_every_table
from dwtools.verdict.summary import RunSummary

Block = tuple[str, str]  # a kind ("code", "text", "error", "html" or "image") and its content

_markdown = mistune.create_markdown(escape=False, plugins=["table", "strikethrough"])
_FACTS = re.compile(r'<meta name="dwtools-run" content="([^"]*)">')


def page_name(name: str, run_id: str) -> str:
    return f"{Path(name).name}-{run_id}.html"


def write(page: Path, name: str, summary: RunSummary, notebook: Any | None) -> None:
    """Write a run's page, with its verdict and its notebook's cells, and bring the index up to date."""
    blocks = _blocks_of(notebook) if notebook else []
    facts = base64.b64encode(json.dumps(_facts(name, summary)).encode()).decode()
    write_page(page, f"{name}: {summary.verdict}", "report", name=name, result=summary, blocks=blocks, facts=facts)
    with FileLock(page.with_name(".index.lock"), mode=0o660):
        oldest_first = sorted(runs(page.parent), key=lambda run: run["started"])
        write_page(page.with_name("index.html"), "Runs", "index", runs=oldest_first[::-1])


def _facts(name: str, summary: RunSummary) -> dict[str, Any]:
    """Return what a page says of its run to the index and to the mail's deadline and escalation."""
    return {
        "name": name,
        "verdict": summary.verdict,
        "status": summary.exit_status,
        "seconds": summary.seconds,
        "started": summary.started_at.isoformat(" "),
        "run_id": summary.run_id,
        "environment": summary.environment,
        "finished": is_whole(summary),
        "plan": summary.plan,
        "pending": bool(summary.problem) and not summary.seconds and not summary.is_refused,
    }


def refused(folder: Path, name: str, error: Exception, plan: str) -> None:
    """Write a page for a night that could not start, or the latest page would be an earlier night's."""
    summary = RunSummary.blank(new_run_id(), problem=hide_passwords(str(error)), is_refused=True, plan=plan)
    with suppress(OSError):  # the refusal matters more
        write(private_folder(folder) / page_name(name, summary.run_id), name, summary, None)


def is_whole(summary: RunSummary) -> bool:
    """Return whether the run reached its end, and left out no table but those that the plan disables."""
    return not summary.problem and selects_every_table(summary)


def add_warnings(page: Path, warnings: list[str]) -> None:
    """Put under the verdict what went wrong after the page was written."""
    paragraphs = Markup().join(Markup("<p>{}</p>").format(warning) for warning in warnings)
    box = Markup('\n<div class="box warn">{}</div>').format(paragraphs)
    html = page.read_text(encoding="utf-8").replace("</header>", f"</header>{box}", 1)
    with replacing(page) as draft:
        draft.write_text(html, encoding="utf-8")


def runs(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the facts of each run that has a page. Each page carries its own, so old ones can simply be deleted."""
    for page in folder.glob("*.html"):
        # It may be another account's, or damaged, or deleted just now.
        with suppress(OSError, ValueError), page.open(encoding="utf-8", errors="replace") as file:
            if found := _FACTS.search(file.read(2048) + file.readline()):
                yield json.loads(base64.b64decode(found[1])) | {"page": page.name}


def _blocks_of(notebook: Any) -> list[Block]:
    """Return what the page shows of a notebook. Code cells with no output between them become one block."""
    blocks: list[Block] = []
    for cell in notebook.cells:
        for kind, content in _cell_blocks(cell):
            if kind == "code" and blocks and blocks[-1][0] == "code":
                blocks[-1] = ("code", f"{blocks[-1][1]}\n\n{content}")
            else:
                blocks.append((kind, content))
    return blocks


def _cell_blocks(cell: Any) -> Iterator[Block]:
    """Yield a cell and its outputs. Of a cell that is tagged to stay out of the report, only an error is shown."""
    tags = cell.metadata.get("tags", ())
    if cell.cell_type == "markdown" and not {UNREPORTED, "papermill-error-cell-tag"} & set(tags):
        yield "html", _inert(str(_markdown(cell.source)))
    if cell.cell_type != "code":
        return
    if UNREPORTED in tags:
        yield from (_output(output) for output in cell.outputs if output.output_type == "error")
        return
    yield "code", hide_passwords(cell.source)
    for is_stream, outputs in groupby(cell.outputs, key=lambda output: output.output_type == "stream"):
        if not is_stream:
            yield from map(_output, outputs)
        elif text := "".join(output.text for output in outputs):
            yield "text", _plain(text)


def _output(output: Any) -> Block:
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
    """Return text as a terminal would leave it: no colour codes, and only the last state of a redrawn line."""
    return hide_passwords(re.sub(r"\x1b\[[\d;]*[A-Za-z]|(?m:^[^\n]*\r(?!\n))", "", text))


def _inert(html: str) -> Markup:
    """Return HTML from a cell, with nothing left in it that runs or fetches."""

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
