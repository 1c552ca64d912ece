"""Run every benchmark, or those named: python -m benchmarks loads"""

import compileall
import os
import platform
import sys
from importlib import import_module

from benchmarks.harness import RESULTS, WORK
from tests.support import servers

PARTS = ["loads", "history", "comparisons", "screens", "facts", "fixed", "growth", "dedupe", "distribution"]

if __name__ == "__main__":
    WORK.mkdir(exist_ok=True)
    compileall.compile_dir(WORK.parents[1] / "dwtools", quiet=1)  # as an installed package is
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    with servers.postgresql(durable=True) as server:
        for name in sys.argv[1:] or PARTS:
            import_module(f"benchmarks.{name}").run(server.set(drivername="postgresql").render_as_string(False))
    if RESULTS:
        print("\n| Job | dwtools | Hand-written SQL | Fastest peer | Times its speed | Target |\n" + "|---" * 6 + "|")
        print("\n".join(RESULTS))
