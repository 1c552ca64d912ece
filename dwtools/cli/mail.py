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
    client = SmtpClient(settings, datetime.now(UTC))
    occasions = {
        "completion": f"every run of {', '.join(settings.notebooks)}",
        "errors": "every run that is not clean",
        "escalation": f"a problem in {settings.escalate_after} runs in a row",
    }
    if settings.deadline:
        occasions["escalation"] += f", or no run by {settings.deadline}"
    for name, addresses in settings.lists.items():
        click.echo(f"{name}: {', '.join(addresses) or 'nobody'} ({occasions[name]})")
        text = f"This is a test, and nothing is wrong.\n\nYou are on the {name} list, which hears of {occasions[name]}."
        if test and client.send(name, Message(f"Test of the {name} list", text)):
            click.echo("  A test mail was sent.")
    _exit(client.problems, 0)


@click.command()
def watch() -> None:
    """Escalate if no run met the deadline in params/mail.yml."""
    from dwtools.mail.deadline import watch

    watched = watch()
    click.echo(watched.verdict)
    _exit(watched.problems, 0 if watched.met else 1)


def _exit(problems: list[str], status: int) -> None:
    """Print the problems in sending, and exit with 2 if there are any, or else with `status`."""
    for problem in problems:
        click.echo(problem, err=True)
    sys.exit(2 if problems else status)
