"""A run's temporary folder. It holds source rows, so it is removed as soon as a runner is killed."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from dwtools.core.temporary import TemporaryFolder

# Its input ends when the runner does, however that ends. It then gives the kernel a moment to go too.
_JANITOR = """import shutil, sys, time
sys.stdin.read()
time.sleep(0.3)
for folder in sys.argv[1:]:
    shutil.rmtree(folder, ignore_errors=True)"""


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Give a temporary folder, which a small process removes if this one is killed."""
    folder = TemporaryFolder.make()
    command = [sys.executable, "-I", "-S", "-c", _JANITOR, str(folder.path), str(folder.root)]
    quiet = subprocess.DEVNULL
    with (
        folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as janitor,
    ):
        try:
            yield str(folder.path)
        finally:
            janitor.kill()
