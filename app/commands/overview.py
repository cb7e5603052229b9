"""The state of the whole, and pausing parts of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from app.commands import words
from app.commands.base import Exit, ask, json_option, plain_text, print_json, print_table
from app.printable import printable

if TYPE_CHECKING:
    from app.client import Client
    from app.wire import Pause, Stats, WorkerInfo


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the counts, and exit with 1 if anything needs attention."""

    async def read(client: Client) -> tuple[str, Stats]:
        return client.url, await client.stats()

    url, stats = ask(read)
    online = [worker for worker in stats.workers if worker.online]
    troubles = []
    if stats.down_since:
        since = words.clock(stats.down_since)
        troubles.append(f"Towline is down for maintenance, since {since}; `towline up` ends that")
    troubles += [alert.text for alert in stats.alerts]
    troubles += [f"{worker.name} {trouble}" for worker in online if (trouble := _trouble(worker))]
    if stats.jobs["queued"] and not online:
        troubles.append("jobs are queued, and no worker is online")
    if as_json:
        import msgspec

        print_json({"url": url, **msgspec.structs.asdict(stats), "attention": troubles})
    else:
        lines = [
            ("web", url),
            ("jobs", ", ".join(f"{count:,} {name}" for name, count in stats.jobs.items())),
            ("workers", f"{len(online)} online, {len(stats.workers) - len(online)} offline"),
            *(("paused", _in_words(one)) for one in stats.paused),
            *(("attention", trouble) for trouble in troubles),
        ]
        for label, text in lines:
            click.echo(f"{label:<10} {printable(text)}")
    if troubles:
        raise SystemExit(Exit.FAILED)


def _trouble(worker: WorkerInfo) -> str:
    if worker.not_claiming:
        return f"takes no jobs while {worker.not_claiming}"
    return f"defines {', '.join(worker.drift)} differently from the web" if worker.drift else ""


def _in_words(target: Pause) -> str:
    named = {"type": target.type, "queue": target.queue, "group": target.group}
    return next(f'the {scope} "{name}"' for scope, name in named.items() if name)


@click.command()
@json_option
def workers(as_json: bool) -> None:
    """List the workers, and what each can run."""
    found = ask(lambda client: client.stats()).workers
    if as_json:
        print_json(found)
        return
    print_table(
        ["NAME", "STATE", "SEEN", "HOLDS", "SLOTS", "QUEUES", "TYPES"],
        (
            [
                *(one.name, "online" if one.online else "offline", words.ago(one.seen_at)),
                *(one.running, one.concurrency, ",".join(one.queues or ["all"])),
                ",".join(one.types),
            ]
            for one in found
        ),
    )
    for worker in found:
        if trouble := _trouble(worker):
            click.echo(printable(f"{worker.name} {trouble}"))


@click.command()
@json_option
def schedules(as_json: bool) -> None:
    """List the schedules, each with its last and next run."""
    found = ask(lambda client: client.schedules())
    if as_json:
        print_json(found)
        return
    print_table(
        ["NAME", "CRON", "ZONE", "JOB", "NEXT", "LAST"],
        (
            [
                *(one.name, one.cron, one.timezone, one.job, words.clock(one.next_at)),
                one.last_at and f"{words.ago(one.last_at)}: {one.last_job_id}, {one.last_status}",
            ]
            for one in found
        ),
    )


def _target_options[F: Callable[..., Any]](command: F) -> F:
    for scope in ("group", "queue", "type"):
        command = click.option(f"--{scope}", type=plain_text, metavar="NAME")(command)
    return json_option(command)


@click.command()
@_target_options
def pause(as_json: bool, **target: str | None) -> None:
    """Start no more jobs of a type, queue or group. They are still accepted."""
    _check_one(target)
    _print_paused(ask(lambda client: client.pause(**target)), as_json)


@click.command()
@_target_options
def resume(as_json: bool, **target: str | None) -> None:
    """Undo a pause."""
    _check_one(target)
    _print_paused(ask(lambda client: client.resume(**target)), as_json)


def _check_one(target: dict[str, str | None]) -> None:
    if sum(name is not None for name in target.values()) != 1:
        raise click.UsageError("give exactly one of --type, --queue and --group")


def _print_paused(paused: list[Pause], as_json: bool) -> None:
    if as_json:
        print_json(paused)
    else:
        click.echo(printable(f"paused: {', '.join(map(_in_words, paused)) or 'nothing'}"))
