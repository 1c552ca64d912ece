"""Step 6: suspend. Settle what becomes of the rows that were held or rejected before, and of their corrections."""

from dataclasses import replace

from dwtools.core.names import find
from dwtools.loading.auditing import stamp
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import LoadContext
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.repeats import without_holding_stored
from dwtools.loading.suspense.carrying import came_again
from dwtools.loading.suspense.corrections import Corrections
from dwtools.loading.suspense.retry import assume_refused_again, corrected_retries, end_last_tries
from dwtools.loading.suspense.review import give_up, keep_rejected_out, review
from dwtools.loading.suspense.state import Reviewed
from dwtools.loading.suspense.uncorrected import keep_uncorrected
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
    return corrections


def correct_held_rows(load: LoadContext, corrections: Corrections) -> Reviewed:
    """Return the held rows as the extract is to see them: a rejected one that is newly corrected must be read again."""
    return review(load.suspense, corrections, load.attempt.entry.load_id)


def review_held_rows(load: LoadContext, extract: ExtractPlan, corrections: Corrections) -> Reviewed:
    """Return the held rows with new tries if the rules have changed, and rejected if they can never come again.

    A verification does neither.
    """
    load_id = load.attempt.entry.load_id
    if load.verification:
        return review(load.suspense, corrections, load_id)
    reviewed = review(load.suspense, corrections, load_id, starts_over=extract.has_new_rules)
    return give_up(reviewed, load.planner.gives_up, load_id)


def suspend(load: LoadContext, conformed: Conformed) -> Conformed:
    """Return the rows with their last fates: those that were rejected stay out, and the others get their audit keys."""
    carried = conformed.carried
    staged = conformed.staged
    batch = keep_rejected_out(carried.reviewed, staged, conformed.batch)
    if load.options.dry_run:
        batch = assume_refused_again(carried, staged, batch)

    was_held = came_again(carried, staged) if conformed.is_read_again else None
    if was_held is not None and load.options.repeats == "new":
        turned = turned_columns(conformed.extract, batch, load.target)
        batch = without_holding_stored(batch, load.target, was_held, turned)

    carried = keep_uncorrected(carried, staged, batch)
    batch = end_last_tries(carried, batch)
    batch = stamp(batch, load.attempt.entry.load_id)
    return replace(
        conformed,
        batch=batch,
        carried=carried,
        was_held=was_held,
        corrected_retries=corrected_retries(carried),
        holds_past_rows=carried.uncorrected is not None and load.workspace.any(carried.uncorrected.past),
    )
