"""What the campaigns of random nights share: their length, and a night that is killed.

NIGHTS is the number of nights in each campaign, shared among its engines. SEED picks other nights.
With `-s`, a campaign prints what it did.
"""

import itertools
import multiprocessing
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import dwtools as dw
from dwtools.dialects import TableName
from tests.support.helpers import wait_for

NIGHTS = int(os.environ.get("NIGHTS", 18))
SEED = int(os.environ.get("SEED", 0))


def night(resume=False):
    run = dw.start_run(dw.read_plan(), resume=resume)
    run.load()
    return run.finish()


# Where to die, and about how many such moments a night has. A "commit" is one that holds rows of the plan's tables.
MOMENTS = {"statement": 120, "alteration": 1, "write": 8, "before commit": 4, "after commit": 4, "any commit": 20}


def _doomed_night(tables, moment, number):
    """In a process of its own: a night that gets SIGKILL the `number`th time that it comes to such a moment."""
    seen, writing = itertools.count(), set()

    def reach(this):
        if this == moment and next(seen) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def after(this, method):
        def call(session, subject, *rest, **named):
            done = method(session, subject, *rest, **named)
            if not isinstance(subject, TableName) or subject.name in tables:
                writing.update([session] * (this == "write"))
                reach(this)
            return done

        return call

    def around(method):
        @contextmanager
        def transaction(session):
            with method(session):
                yield
                reach("before commit" if session in writing else None)
            reach("after commit" if session in writing else None)
            writing.discard(session)
            reach("any commit")

        return transaction

    moments = {"execute": "statement"} | dict.fromkeys(("insert", "update", "delete"), "write")
    moments |= dict.fromkeys(("create", "add_column", "widen"), "alteration")
    with dw.connect("wh").session(write=True) as session:
        kind = type(session)
    for name, this in moments.items():
        setattr(kind, name, after(this, getattr(kind, name)))
    kind.transaction = around(kind.transaction)
    night()


def prepare_kills(monkeypatch):
    """Have the nights that are to be killed fork from a process that has imported all that they need."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    modules = ["pandas", "dwtools.runs.nightly", "dwtools.dialects.postgresql.session", "adbc_driver_postgresql.dbapi"]
    multiprocessing.set_forkserver_preload([__name__, *modules])


def killed_night(tables, moment, number):
    """Run a night that is killed at a moment. Return whether it came to that moment."""
    child = multiprocessing.get_context("forkserver").Process(target=_doomed_night, args=(set(tables), moment, number))
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return bool(child.exitcode)


def wait_for_the_dead(db):
    """A killed night's server processes may still be committing, or reading a slot."""
    if db.engine == "postgresql":
        others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND usename = user"
        wait_for(lambda: db.value(others) == 1)
