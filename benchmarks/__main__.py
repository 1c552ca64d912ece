"""Run every benchmark, or those named: python -m benchmarks loads"""

import os
import platform
import sys
from importlib import import_module

from benchmarks.harness import WORK, serve_orders
from tests import servers

if __name__ == "__main__":
    WORK.mkdir(exist_ok=True)
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    with servers.postgresql(durable=True) as server:
        url = server.set(drivername="postgresql").render_as_string(hide_password=False)
        serve_orders(url)
        for name in sys.argv[1:] or ["loads", "comparisons", "history", "screens", "facts", "dedupe", "distribution"]:
            import_module(f"benchmarks.{name}").run(url)
