import base64
import email
import email.policy
import gzip
import itertools
import os
import re
import socket
import ssl
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from dwtools.core.notes import Note
from dwtools.execution import report
from dwtools.ledger.loads import LoadEntry
from dwtools.mail import smtp
from dwtools.mail.deadline import watch
from dwtools.mail.notify import notify, notify_refused, notify_starting
from dwtools.verdict.outcome import TableOutcome
from dwtools.verdict.summary import RunSummary
from tests.support.helpers import ROOT

PASSWORD = "canary-123"
AUTHORITY = trustme.CA()
LISTS = "completion: [team@example.org, boss@example.org]\nerrors: oncall@example.org\nescalation: head@example.org\n"
LOGIN = "user: etl\npassword: ${SMTP_PASSWORD}\nca_file: params/ca.pem\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Inbox:
    """What an SMTP server on loopback was given."""

    def __init__(self):
        self.mails, self.logins, self.port = [], [], free_port()

    def authenticate(self, server, session, envelope, mechanism, login):
        self.logins.append(login.password.decode())
        if login.password.decode() == PASSWORD:
            return AuthResult(success=True)
        echo = f"535 No: {login.password.decode()} {base64.b64encode(login.password).decode()}"
        return AuthResult(success=False, handled=False, message=echo)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("gone"):
            return "550 <b>No such user</b>"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.mails.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default)))
        return "250 OK"

    def take(self, who):
        taken = [mail for to, mail in self.mails if f"{who}@example.org" in to]
        self.mails = [(to, mail) for to, mail in self.mails if f"{who}@example.org" not in to]
        return taken


@pytest.fixture
def serve(write, monkeypatch):
    monkeypatch.setenv("SMTP_PASSWORD", PASSWORD)
    monkeypatch.delenv("DWTOOLS_ENV", raising=False)
    monkeypatch.setattr(RunSummary, "charts", lambda self: [])
    monkeypatch.setattr(socket, "getfqdn", lambda *_: "localhost")
    with ExitStack() as servers:

        def serve(settings=LISTS, tls="tls_context", name="127.0.0.1", authority=AUTHORITY, **options):
            inbox, context = Inbox(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(name).configure_cert(context)
            options |= {"authenticator": inbox.authenticate, "auth_require_tls": False} | (
                {tls: context} if tls else {}
            )
            controller = Controller(inbox, "127.0.0.1", inbox.port, **options)
            controller.start()
            servers.callback(controller.stop)
            write("params/ca.pem", AUTHORITY.cert_pem.bytes())
            server = f"server: 127.0.0.1\nport: {inbox.port}\nsender: Clínica <etl@example.org>\n"
            write("params/mail.yml", server + LOGIN + settings)
            return inbox

        yield serve


def at(day, hour=2, minute=0):
    return datetime(2026, 3, day, hour, minute, tzinfo=UTC)


def table(name, status="loaded", **fields):
    return TableOutcome(name, LoadEntry(1, None, name, "source", status, at(1), **fields))


FINE, FAILED = table("payers"), table("payers", "failed", notes=(Note("payers.csv is missing.", "failure"),))
HELD = table("visits", rows_held=2)
_ids = itertools.count()


def written(start, *tables, seconds=600, name="nightly", **fields):
    summary = RunSummary(f"run{next(_ids)}", start.replace(tzinfo=None), seconds, tables, rerun=(), **fields)
    page = Path(f"reports/{name}-{summary.run_id}.html").absolute()
    report.write(page, name, summary, None)
    return summary, page


def night(start, *tables, name="nightly", **fields):
    summary, page = written(start, *tables, name=name, **fields)
    return notify(name, summary, page, now=start + timedelta(seconds=summary.seconds))


def killed(start):
    assert notify_starting("nightly", now=start) == []
    written(start, seconds=0, problem="The run is still going, or was killed.")


def text(mail):
    return mail.get_body(("plain",)).get_content().replace("\r\n", "\n")


def files(mail):
    return {part.get_filename(): part.get_payload(decode=True) for part in mail.iter_attachments()}


def subjects(inbox, who="head"):
    return [mail["Subject"].split("nightly: ")[1] for mail in inbox.take(who)]


@pytest.mark.thorough
def test_a_real_run_is_mailed_from_a_plain_notebook(serve, write, monkeypatch):
    inbox = serve()
    write("params/plan.yml", "warehouse: w.duckdb\ntables:\n  a: {from: a.csv, key: id}\n  b: {from: b.csv, key: id}")
    write("a.csv", "id,v\n1,private-one\n1,private-two\n2,x\n")
    run = dw.start_run(dw.read_plan())
    run.load()
    summary = run.finish()
    assert dw.send_mail(summary) == []
    (error,), (done,) = inbox.take("oncall"), inbox.take("boss")
    assert (inbox.mails, set(inbox.logins)) == ([], {PASSWORD})
    assert done["Subject"].strip() == f"[{Path.cwd().name}] nightly: 1 of 2 tables did not load"
    assert "Error report" in error["Subject"] and text(error) == text(done)
    assert text(done).startswith("1 of 2 tables did not load") and "a: 2 rows held." in text(done)
    assert all(summary.command(table) in text(done) for table in summary.tables)
    (page,) = Path("reports").glob("nightly-*.html")
    assert files(done) == {page.name: page.read_bytes()}
    assert "private-" not in text(done) + page.read_text()

    monkeypatch.setenv("DWTOOLS_JOURNAL", "run.jsonl")
    assert (dw.send_mail(summary), inbox.mails) == ([], [])


def test_a_clean_run_goes_to_one_list_with_its_keys(serve, write):
    inbox = serve()
    write("reports/n.keys.log", '{"table": "payers", "id": "é"}\n')
    assert night(at(1), table("payers", notes=(Note("2 facts re-keyed.", "restated"),)), keys_log="n.keys.log") == []
    ((to, mail),) = inbox.mails
    assert to == ["team@example.org", "boss@example.org"] and mail["From"] == "Clínica <etl@example.org>"
    assert "RESTATED\n\npayers: 2 facts re-keyed." in text(mail) and "ATTENTION" not in text(mail)
    assert files(mail)["n.keys.log"].decode() == '{"table": "payers", "id": "é"}\n'


def test_big_files_are_compressed_or_left_out(serve, write, monkeypatch):
    inbox = serve(data_size_limit=150_000)
    monkeypatch.setattr(smtp, "PLAIN_BYTES", 50_000)
    monkeypatch.setattr(smtp, "ROOM_BYTES", 200_000)
    for content in (b"key\n" * 100_000, os.urandom(250_000), os.urandom(150_000)):
        write("reports/k.log", content)
        assert night(at(1), FINE, keys_log="k.log") == []
    packed, too_big, too_big_for_the_server = inbox.take("team")
    assert gzip.decompress(files(packed)["k.log.gz"]) == b"key\n" * 100_000 and "compressed" in text(packed)
    assert len(files(too_big)) == 1 and "k.log (250.0 kB) is too big to mail" in text(too_big)
    assert not files(too_big_for_the_server) and "too big to mail" in text(too_big_for_the_server)


def test_names_stay_text_and_passwords_are_hidden(serve):
    inbox = serve("completion: team@example.org")
    name = "x\r\nBcc: a@example.org =?utf-8?q?=0ABcc:_b@example.org?= é"
    assert (
        night(at(1), table(name, "failed", notes=(Note(f"postgresql://u:{PASSWORD}@db/x\n.\nQUIT", "failure"),))) == []
    )
    ((to, mail),) = inbox.mails
    assert to == ["team@example.org"] and "Bcc" not in mail and mail["Subject"].endswith("é did not load")
    assert "u:***@db/x\n.\nQUIT" in text(mail)


@pytest.mark.parametrize(
    ("server", "problem"),
    [
        ({"tls": None}, "offers no STARTTLS"),
        ({"name": "other.example.org"}, "mismatch"),
        ({"authority": trustme.CA()}, "is not trusted"),
        ({"tls": "ssl_context", "name": "other.example.org"}, "mismatch"),
        ({"tls": "ssl_context"}, None),
    ],
)
def test_tls_is_verified_or_nothing_is_sent(serve, monkeypatch, server, problem):
    inbox = serve(**server)
    if server.get("tls"):
        monkeypatch.setattr(smtp, "IMPLICIT_TLS_PORT", inbox.port)
    problems = night(at(1), FINE)
    if problem:
        assert problem in problems[0] and (inbox.mails, inbox.logins) == ([], [])
    else:
        assert (problems, len(inbox.mails)) == ([], 1)


def test_failures_to_send_go_on_the_page(serve, monkeypatch):
    inbox = serve("completion: [team@example.org, gone@example.org]\nerrors: gone2@example.org\n")
    summary, page = written(at(1), FAILED)
    nobody, some = notify("nightly", summary, page)
    assert "errors list was not sent" in nobody and "refused gone@example.org (550" in some
    assert len(inbox.take("team")) == 1 and "&lt;b&gt;No such user" in page.read_text()

    monkeypatch.setenv("SMTP_PASSWORD", "wrong-canary")
    (problem,) = night(at(2), FINE)
    assert "refused the login of etl" in problem and inbox.mails == []
    everything = problem + "".join(file.read_text() for file in Path("reports").iterdir())
    assert "canary" not in everything and base64.b64encode(b"wrong-canary").decode() not in everything
    monkeypatch.delenv("SMTP_PASSWORD")
    assert "${SMTP_PASSWORD}, but that environment variable is not set" in night(at(3), FINE)[0]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (f"user: etl\npassword: {PASSWORD}", "should name an environment variable"),
        (f"password: [{PASSWORD}", "not valid YAML"),
        ("user: etl", "go together"),
        ("complation: a@example.org", "Did you mean 'completion'"),
        ("completion: a@example.org; b@example.org", "it should be an address"),
        ("deadline: 07:00", "and a time zone"),
        ("deadline: 07:00 Mars/Olympus", "and a time zone"),
        ("deadline: 07:00 UTC", "Add an escalation list"),
        ("ca_file: nowhere.pem", "nowhere.pem cannot be read"),
        ("", "refused"),
    ],
)
def test_faulty_settings_are_reported(write, line, problem):
    write("params/mail.yml", f"server: 127.0.0.1\nport: {free_port()}\nsender: a@b.org\nerrors: c@d.org\n{line}")
    summary, page = written(at(1), problem="The kernel died.")
    (found,) = notify("nightly", summary, page)
    assert problem in found and "was not sent" in page.read_text() and PASSWORD not in found + page.read_text()


def test_only_this_environment_and_the_named_notebooks_mail(serve, monkeypatch):
    inbox = serve()
    assert night(at(1), FAILED, name="load") == []
    killed(at(1)), killed(at(2)), killed(at(3))
    monkeypatch.setenv("DWTOOLS_ENV", "test")
    assert (night(at(4), FAILED), inbox.mails) == ([], [])
    Path("params/mail.yml").rename("params/mail.test.yml")
    night(at(5), problem="The kernel died.")
    assert inbox.take("team")[0]["Subject"].split()[1] == "test]" and not inbox.take("head")


def test_a_problem_escalates_once_then_every_third_run_and_when_over(serve):
    inbox, heard = serve("escalation: head@example.org"), {}
    nights = [[FAILED], [FAILED], [FINE], [FAILED], [FAILED, HELD], *[[FAILED, HELD]] * 4, [FINE, HELD], [FINE]]
    for day, tables in [*enumerate(nights, 1), (20, [FINE]), (21, [FINE])]:
        assert night(at(day), *tables) == []
        if mails := inbox.take("head"):
            heard[day] = mails
        for page in Path("reports").glob("*.html"):
            page.unlink()
    assert {day: [mail["Subject"].split("nightly: ")[1] for mail in mails] for day, mails in heard.items()} == {
        6: ["Escalation after 3 runs: payers"],
        7: ["Escalation after 4 runs: payers, visits"],
        10: ["Escalation over: payers", "Escalation after 6 runs: visits"],
        20: ["Escalation over: visits"],
    }
    assert "3 runs, since 04 Mar 2026, 02:00 UTC: payers\nfailed. payers.csv is missing." in text(heard[6][0])
    assert "no longer among the tables" in text(heard[20][0])


def test_a_run_that_reaches_no_table_ends_no_problem(serve):
    inbox = serve("escalation: head@example.org\nescalate_after: 2")
    night(at(1), FAILED)
    night(at(2), TableOutcome("payers", None), problem="The warehouse is down.")
    night(at(3), table("payers", "failed", notes=(Note("plans did not load.", "skipped"),)))
    assert subjects(inbox) == []
    night(at(4), FAILED)
    assert subjects(inbox) == ["Escalation after 2 runs: payers"]


def test_killed_unfinished_and_refused_runs_are_one_problem(serve):
    inbox = serve()
    killed(at(1))
    night(at(2), problem="The warehouse is down.")
    assert subjects(inbox, "oncall") == ["The run did not finish"] and subjects(inbox) == []
    assert notify_refused("nightly", dw.ConfigError("There is no option 'kye'."), now=at(3)) == []
    assert subjects(inbox, "oncall") == ["The run was refused before it started"]
    assert "3 runs, since 01 Mar 2026, 02:00 UTC: the run\nThere is no option 'kye'." in text(inbox.take("head")[0])
    night(at(4), FINE)
    assert subjects(inbox) == ["Escalation over: the run"]


def test_runs_that_are_always_killed_escalate_but_old_pages_do_not(serve):
    inbox = serve("escalation: head@example.org")
    for day in (1, 3, 5):
        written(at(day), seconds=0, problem="Going.")
        written(at(day + 1), FINE)
    night(at(7), problem="The kernel died.")
    night(at(8), FINE)
    for facts in list(report.runs(Path("reports"))):
        if not facts["pending"]:
            Path("reports", facts["page"]).unlink()
    for day in (9, 10, 11):
        killed(at(day))
    assert subjects(inbox) == []
    killed(at(12))
    assert "3 runs, since 09 Mar" in text(inbox.take("head")[0])


def test_an_escalation_that_was_not_sent_stays_due(serve, monkeypatch):
    inbox = serve("escalation: head@example.org\nescalate_after: 2")
    for day, outcome, password in [(1, FAILED, ""), (2, FAILED, ""), (3, FAILED, PASSWORD), (4, FINE, "")]:
        monkeypatch.setenv("SMTP_PASSWORD", password)
        night(at(day), outcome)
    monkeypatch.setenv("SMTP_PASSWORD", PASSWORD)
    night(at(5), FINE)
    assert subjects(inbox) == ["Escalation after 3 runs: payers", "Escalation over: payers"]

    Path("reports/.escalation-nightly.json").write_text("{")
    assert "counted afresh" in night(at(6), FINE)[0] and night(at(7), FINE) == []


def test_mail_goes_out_when_nothing_can_be_written(serve, write):
    inbox = serve(LISTS + "deadline: 07:00 UTC")
    write("reports", "not a folder")
    assert "could not be written" in notify_refused("nightly", OSError(28, "No space left"), now=at(1))[-1]
    notify_refused("nightly", KeyError(PASSWORD), now=at(2))
    full, unforeseen = map(text, inbox.take("oncall"))
    assert full.startswith("The run did not finish") and "No space left" in full
    assert "KeyError" in unforeseen and PASSWORD not in unforeseen
    assert not watch(at(2, 7)).met and len(inbox.take("head")) == 1


def test_the_deadline(serve):
    inbox = serve("escalation: head@example.org\ndeadline: 07:00 Europe/London")

    def missed():
        return [
            text(mail).split("\n")[0].removeprefix("nightly missed the deadline of ") for mail in inbox.take("head")
        ]

    night(at(22, 12), FINE)  # the first ever, by hand
    night(at(22, 13), FINE)
    night(at(23), FAILED)
    night(at(23, 10), FINE)  # a rerun is not late, and does not count for tomorrow
    for page in Path("reports").glob("*.html"):
        page.unlink()
    assert watch(at(23, 7)).met and watch(at(24, 6, 59)).met and missed() == []

    night(at(24), FINE, left_out=(("visits", "not selected"),))
    assert not watch(at(24, 7)).met and not watch(at(24, 8)).met
    assert missed() == [
        "24 Mar 2026, 07:00 GMT. No whole run has finished since 23 Mar 2026, 19:00 GMT. Check the scheduler."
    ]

    summary, page = written(at(25), seconds=0, problem="Going.")
    watch(at(25, 7))
    report.write(page, "nightly", summary := replace(summary, problem="", seconds=6 * 3600), None)
    notify("nightly", summary, page, now=at(25, 8))
    assert missed() == [
        "25 Mar 2026, 07:00 GMT. The last run, of 25 Mar 2026, 02:00 GMT, is still going, or was killed."
    ]

    night(at(26), problem="The warehouse is down.")
    watch(at(26, 7))
    assert missed() == ["26 Mar 2026, 07:00 GMT. The run did not finish. The warehouse is down."]

    night(at(27, 22), FINE, left_out=(("a", "disabled"),))  # an evening run is early, and not late
    assert watch(at(28, 7)).met and missed() == []

    night(at(29), FINE, seconds=4.5 * 3600)  # the clocks have gone forward
    assert not watch(at(29, 7)).met
    assert missed() == ["29 Mar 2026, 07:00 BST. The run ended at 29 Mar 2026, 07:30 BST."]


def test_the_commands(serve, monkeypatch):
    def command(*arguments):
        return CliRunner().invoke(commands, arguments)

    assert "no mail is sent" in str(command("mail").exception)
    inbox = serve(LISTS + f"deadline: {datetime.now(UTC) - timedelta(hours=1):%H:%M} UTC")
    assert "errors: oncall@example.org" in command("mail").output and inbox.mails == []
    assert (command("mail", "--test").exit_code, len(inbox.mails), len(inbox.take("head"))) == (0, 3, 1)
    monkeypatch.setenv("SMTP_PASSWORD", "wrong")
    assert (command("mail", "--test").exit_code, command("watch").exit_code) == (2, 2)
    monkeypatch.setenv("SMTP_PASSWORD", PASSWORD)
    assert (command("watch").exit_code, command("watch").exit_code, len(inbox.take("head"))) == (1, 1, 1)
    written(datetime.now(UTC) - timedelta(hours=2), FINE)
    assert command("watch").exit_code == 0


def test_the_manual(write):
    settings, shown = re.findall(r"```(?:yaml|console).*?\n(.*?)```", (ROOT / "docs/mail.md").read_text(), re.DOTALL)
    write("params/mail.yml", settings)
    assert shown == "$ dwtools mail\n" + CliRunner().invoke(commands, ["mail"]).output


def test_a_run_of_some_tables_does_not_end_the_trouble_of_whole_runs(serve):
    inbox = serve(LISTS + "escalate_after: 2\n")
    for day in (1, 2):
        notify("nightly", *written(at(day), problem="The kernel died."), now=at(day, 3))
        notify("nightly", *written(at(day, 9), FINE, left_out=(("visits", "not selected"),)), now=at(day, 10))
    assert ["Escalation after 2 runs: the run" in mail["Subject"] for mail in inbox.take("head")] == [True]
