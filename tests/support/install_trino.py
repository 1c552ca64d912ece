"""Installs conda-forge's Trino server in the folder that is its argument, with no conda needed."""

import asyncio
import os
import sys

import rattler

PACKAGE = "trino-server==434"


async def install(folder):
    (records,) = await rattler.Gateway().query(["conda-forge"], ["noarch"], [PACKAGE], recursive=False)
    newest = max(records, key=lambda record: record.build_number)
    await rattler.install([newest], folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
    # A thread of rattler's may still be handing over its result, and would abort a Python that is shutting down.
    os._exit(0)
