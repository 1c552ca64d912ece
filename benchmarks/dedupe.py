"""100,000 invented people in faulty copies, and as many again who all share a surname, a city and an email."""

import pyarrow as pa

from benchmarks.harness import WORK, fresh, ready, side_by_side
from benchmarks.people import accuracy, people

ROWS, SEED = 100_000, 2026


def matching(is_crowded, warehouse):
    dw = ready("pandas", "splink", "dwtools.matching.dedupe")
    rows, truth = people(ROWS, SEED)
    for name, value in (
        {"surname": "Smith", "city": "London", "email": "desk@example.org"}.items() if is_crowded else ()
    ):
        rows = rows.set_column(rows.column_names.index(name), name, pa.array([value] * ROWS))
    target = dw.connect(fresh(warehouse)).table("person") if warehouse else None

    def work():
        result = dw.dedupe(rows, target, key="id")
        found = result.found if target else result
        return found.compared, found.doubtful.count(), *accuracy(found, truth)

    return work


def run(url=None):
    WORK.mkdir(exist_ok=True)
    jobs = {"result only": (False, None), "into DuckDB": (False, "people"), "three constant columns": (True, None)}
    print(f"Deduplicating {ROWS:,} rows, which make {ROWS * (ROWS - 1) // 2:,} pairs")
    for name, timing in zip(jobs, side_by_side(*((matching, *job) for job in jobs.values()), rounds=3), strict=True):
        compared, doubtful, precision, recall, f1 = timing.answer
        quality = f"precision {precision:.4f}, recall {recall:.3f}, F1 {f1:.3f}"
        print(f"  {name:22} {timing}  {compared:,} compared, {doubtful:,} to review; {quality}")
