"""`dwtools mail` and `dwtools watch`."""

import sys
from datetime import UTC, datetime

import click


@click.command()
@click.option("--test", is_flag=True, help="Also send a test mail to each list.")
def mail(test: bool) -> None:
    """Check params/mail.yml, and show who is told what."""
    from dwtools.mail.settings import required_settings
    from dwtools.mail.smtp import Message, SmtpClient

    settings = required_settings()
    post = SmtpClient(settings, datetime.now(UTC))
    deadline = settings.deadline
    occasions = {
        "completion": f"every run of {', '.join(settings.notebooks)}",
        "errors": "every run that is not clean",
        "escalation": f"a problem in {settings.escalate_after} runs in a row"
        + (f", or no run by {deadline}" if deadline else ""),
    }
    for name, addresses in settings.lists.items():
        click.echo(f"{name}: {', '.join(addresses) or 'nobody'} ({occasions[name]})")
        text = f"This is a test, and nothing is wrong.\n\nYou are on the {name} list, which hears of {occasions[name]}."
        if test and post.send(name, Message(f"Test of the {name} list", text)):
            click.echo("  A test mail was sent.")
    _end(post.problems, 0)


@click.command()
def watch() -> None:
    """Escalate if no run met the deadline in params/mail.yml."""
    from dwtools.mail.deadline import watch

    watched = watch()
    click.echo(watched.verdict)
    _end(watched.problems, 0 if watched.met else 1)


def _end(problems: list[str], status: int) -> None:
    for problem in problems:
        click.echo(problem, err=True)
    sys.exit(2 if problems else status)
