"""Probabilistic matching. Splink compares and weighs the candidate pairs, in a private database."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.dialects import Workspace
from dwtools.matching.blocking import candidate_pairs
from dwtools.matching.clustering import Evidence, Scored
from dwtools.matching.features import ID, build_features
from dwtools.matching.frequencies import count_frequencies
from dwtools.matching.levels import SILENT, Comparison, Level
from dwtools.matching.model import comparisons
from dwtools.matching.normalization import raw_sql
from dwtools.matching.options import Role
from dwtools.matching.records import Records
from dwtools.matching.veto_rules import STRANGERS, build_veto

_LEAST_WEIGHT = 3  # bits. A pair with less could not matter at any prior odds.
_BEST_ODDS = 1 / 500  # that two rows are copies, before their values are seen. More would be rash in a tiny table.
_ROUNDS = 30


def score_pairs(records: Records, roles: Mapping[str, Role]) -> Evidence:
    """Block and score the records. Return the pairs that may be copies, with the prior odds in their weights."""
    splink = _splink(records.label)
    with closing(Workspace.in_memory()) as workspace:
        features = build_features(workspace, records, roles)
        rows, frequencies = count_frequencies(workspace, features)
        model = comparisons(rows.c.keys())
        pairs = candidate_pairs(workspace, rows)
        compared = workspace.count(pairs)
        if not compared:
            return Evidence()
        scored = _score(splink, workspace, rows, pairs, frequencies, model)
        filled = _filled_fields(workspace, rows, model)
    veto = build_veto(list(model), records.count)
    weights = Counter(p.weight for p in scored if not veto(p.levels, filled[p.one], filled[p.other]))
    prior = _prior(weights, records.count)
    weighed = [pair._replace(weight=pair.weight + prior) for pair in scored]
    return Evidence(weighed, filled, veto, compared, final_vetoes=(STRANGERS,))


def _filled_fields(workspace: Workspace, rows: sa.TableClause, model: Mapping[str, Comparison]) -> list[int]:
    """Return, by a record's number, the fields that it has, with a bit for each of the model's comparisons."""
    bits = (f"CASE WHEN {each.has} THEN {1 << i} ELSE 0 END" for i, each in enumerate(model.values()))
    by_record = sa.select(raw_sql(" + ".join(bits))).select_from(rows).order_by(rows.c[ID])
    return [0, *workspace.arrow(by_record).column(0).to_pylist()]


def _splink(label: str) -> Any:
    try:
        import splink
    except ImportError:
        raise ConfigError(
            f'Matching {label} needs Splink, which is not installed. Next: pip install "dwtools[dedupe]". '
            "For exact rules alone, pass match=False.",
            option="match",
        ) from None
    return splink


def _score(
    splink: Any,
    workspace: Workspace,
    rows: sa.TableClause,
    pairs: sa.TableClause,
    frequencies: Mapping[str, sa.TableClause],
    model: Mapping[str, Comparison],
) -> list[Scored]:
    """Have Splink score the pairs at even prior odds. Return them, the weightiest first."""
    settings = splink.SettingsCreator(
        link_type="dedupe_only",
        probability_two_random_records_match=0.5,
        comparisons=[
            {"output_column_name": field, "comparison_levels": [_setting(level) for level in each.levels]}
            for field, each in model.items()
        ],
        retain_matching_columns=True,  # or it drops the levels
    )
    with workspace.lent() as connection:
        api = splink.DuckDBAPI(connection)
        linker = splink.Linker(api.register(rows.name), settings, log_level=None, validate_settings=False)
        for field, table in frequencies.items():
            linker.table_management.register_term_frequency_lookup(api.register(table.name), field)
        linker.table_management.register_blocked_pairs_for_predict(api.register(pairs.name))
        predicted = linker.inference.predict(threshold_match_weight=_LEAST_WEIGHT, warning_mode="never").physical_name
    grades = (_grade(field, comparison) for field, comparison in model.items())
    values = (f"{ID}_l", f"{ID}_r", "round(match_weight, 2)", *grades)
    one, other, weight, *levels = (raw_sql(sql).label(f"c{i}") for i, sql in enumerate(values))
    select = sa.select(one, other, weight, *levels).select_from(sa.table(predicted)).order_by(weight.desc(), one, other)
    known: dict[tuple[int, ...], tuple[int, ...]] = {}  # so that equal ones share their memory
    return [Scored(row[0], row[1], row[2], known.setdefault(row[3:], row[3:])) for row in workspace.fetch(select)]


def _grade(field: str, comparison: Comparison) -> str:
    """Return the SQL for a field's grade. Splink numbers the null level -1, and the others from 0, last first."""
    grades = [int(level.grade) for level in reversed(comparison.levels) if not level.is_null]
    return f"{[int(SILENT), *grades]}[gamma_{field} + 2]"


def _setting(level: Level) -> dict[str, Any]:
    """Return a level as Splink takes it.

    Splink puts the value's frequency in the place of a level's `u`, so any multiple of that goes into `m`.
    """
    if level.is_null:
        return {"sql_condition": level.sql, "is_null_level": True}
    if level.by is None:
        return {"sql_condition": level.sql, "m_probability": level.m, "u_probability": level.u}
    by_frequency = {"tf_adjustment_column": level.by, "disable_tf_exact_match_detection": True}
    return {"sql_condition": level.sql, "m_probability": level.m / level.u, "u_probability": 0.001, **by_frequency}


def _prior(weights: Mapping[float, int], rows: int) -> float:
    """Return the odds in bits that two rows are copies, by expectation maximisation. With no copies they are tiny."""
    pairs = rows * (rows - 1) / 2
    odds = min(1 / rows, _BEST_ODDS)
    for _ in range(_ROUNDS):
        copies = math.fsum(count / (1 + 2**-weight / odds) for weight, count in weights.items())
        odds = min((copies + 1) / pairs, _BEST_ODDS)
    return round(math.log2(odds), 2)
