"""The runner's kernel: this interpreter, in a process that does not outlive the runner and keep its locks.

Run as a script, with the runner's process id before the kernel's own arguments.
"""

import ctypes
import gc
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def _exit_with_runner(runner: int) -> None:
    while os.getppid() == runner:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # for quicker imports, as in the runner
    runner = int(sys.argv.pop(1))
    if sys.platform == "linux":  # at once, even if the kernel is stuck in native code
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if sys.platform != "win32":  # there, the kernel waits on its parent's handle itself
        threading.Thread(target=_exit_with_runner, args=(runner,), daemon=True).start()

    from ipykernel.kernelapp import launch_new_instance

    launch_new_instance([*sys.argv[1:], "--ext=dwtools.core.tracebacks"])
