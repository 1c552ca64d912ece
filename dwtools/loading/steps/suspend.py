"""Step 6: suspend. Settle what becomes of the rows that were held or rejected before, and of their corrections."""

from dataclasses import replace

from dwtools.core.names import find
from dwtools.loading.auditing import stamp
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import LoadContext
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.repeats import without_holding_stored
from dwtools.loading.suspense.corrections import Corrections
from dwtools.loading.text_conversion import turned_columns


def read_corrections(load: LoadContext) -> Corrections:
    """Return the corrections that the ledger has, and those of the workbook that `corrected` names."""
    options = load.options
    suspense = load.suspense
    corrections = Corrections.read(load.workspace, load.attempt.ledger, load.name)
    if options.corrected and not load.verification:
        declared = {**load.source.types, **options.types}
        hashed = {name: declared.get(find(name, declared) or "") for name in options.hashed}
        corrections = corrections.with_workbook(
            options.corrected, suspense.stored, suspense.columns, load.target.kept, load.parse_format, hashed
        )
    suspense.review(corrections)  # a rejected row that is newly corrected must be read again
    return corrections


def review_held_rows(load: LoadContext, extract: ExtractPlan, corrections: Corrections) -> None:
    """Give the held rows new tries if the rules have changed, and reject those that can never come again."""
    load.suspense.review(corrections, starts_over=extract.has_new_rules and not load.verification)
    if not load.verification:
        load.suspense.give_up(load.planner.gives_up)


def suspend(load: LoadContext, conformed: Conformed) -> Conformed:
    """Return the rows with their last fates: those that were rejected stay out, and the others get their audit keys."""
    suspense = load.suspense
    staged = conformed.staged
    batch = suspense.keep_out(staged, conformed.batch)
    if load.options.dry_run:
        batch = suspense.as_last_refused(staged, batch)
    was_held = suspense.came_again(staged) if conformed.is_read_again else None
    if was_held is not None and load.options.repeats == "new":
        turned = turned_columns(conformed.extract, batch, load.target)
        batch = without_holding_stored(batch, load.target, was_held, turned)
    suspense.keep_uncorrected(staged, batch)
    batch = stamp(suspense.after_last_tries(batch), load.attempt.entry.load_id)
    return replace(
        conformed,
        batch=batch,
        was_held=was_held,
        corrected_retries=suspense.corrected_retries(),
        holds_past_rows=suspense.has_past_rows,
    )
