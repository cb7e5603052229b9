"""Looking at jobs, and acting on them."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from app.commands import words
from app.commands.base import (
    RIDE_OUT_S,
    Exit,
    Failure,
    ask,
    exit_code_of,
    id_argument,
    ids_argument,
    json_option,
    json_text,
    plain_text,
    print_either,
    print_json,
    print_table,
)
from app.printable import printable
from app.spans import duration

if TYPE_CHECKING:
    from app.client import Client, Job
    from app.wire import JobSummary

_STATUSES = click.Choice(["queued", "running", "done", "failed", "cancelled"])
_PAGE_JOBS = 1000
_NOTE_CHARACTERS, _VALUE_CHARACTERS = 70, 2000


@click.command()
@click.option("--status", type=_STATUSES)
@click.option("--type", type=plain_text, metavar="NAME")
@click.option("--queue", type=plain_text, metavar="NAME")
@click.option("--group", type=plain_text, metavar="NAME")
@click.option("--name", type=plain_text, metavar="NAME")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@click.option("--ids", "only_ids", is_flag=True, help="Print only the ids, for another command.")
@json_option
def jobs(limit: int, only_ids: bool, as_json: bool, **filters: Any) -> None:
    """List jobs, newest first."""
    found: list[JobSummary] = []

    async def read(client: Client) -> bool:
        cursor = None
        while len(found) < limit and (cursor or not found):
            most = min(limit - len(found), _PAGE_JOBS)
            page = await client.jobs(**filters, limit=most, cursor=cursor)
            found.extend(page.jobs)
            if not (cursor := page.cursor):
                return False
        return True

    has_more = ask(read)
    if as_json:
        print_json(found)
    elif only_ids:
        click.echo("".join(f"{job.id}\n" for job in found), nl=False)
    elif not found:
        click.echo("No job matches." if any(filters.values()) else "There are no jobs.", err=True)
    else:
        print_table(
            ["ID", "TYPE", "STATUS", "CREATED", "NAME", "NOTE"],
            (
                [j.id, j.type, j.status, words.ago(j.created_at), j.name, _short(_note(j))]
                for j in found
            ),
        )
    if has_more:
        click.echo(f"There are more than these {limit:,}; raise --limit to see them.", err=True)


def _note(job: JobSummary) -> str:
    if job.progress:
        share = "" if job.progress.fraction is None else f"{job.progress.fraction:.0%} "
        return share + (job.progress.message or "")
    return job.waiting_for or (job.error or "").partition("\n")[0]


def _short(text: str, most: int = _NOTE_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


@click.command()
@id_argument
@json_option
def show(job_id: int, as_json: bool) -> None:
    """Show one job, with its attempts and why it waits."""
    job = ask(lambda client: client.get(job_id))
    if as_json:
        print_json(job)
        return
    for label, value in _facts(job).items():
        if value:
            text = words.plain_lines(str(value)) if label == "error" else printable(str(value))
            click.echo(f"{label:<12} {text}".replace("\n", f"\n{'':13}"))
    if job.history:
        click.echo()
        print_table(
            ["ATTEMPT", "OUTCOME", "WORKER", "STARTED", "TOOK", "ERROR"],
            (
                [
                    *(one.attempt, one.outcome, one.worker, words.clock(one.started_at)),
                    duration((one.finished_at - one.started_at).total_seconds()),
                    _short((one.error or "").partition("\n")[0]),
                ]
                for one in job.history
            ),
        )


def _facts(job: Job) -> dict[str, object]:
    def value(given: object) -> str | None:
        return None if given is None else _short(json_text(given), _VALUE_CHARACTERS)

    chain = job.chain
    return {
        "job": f"{job.id} ({job.type})",
        "status": job.status,
        "waiting for": job.waiting_for,
        "progress": job.progress and _note(job),
        "name": job.name,
        "queue": f"{job.queue}, priority {job.priority}",
        "group": job.group,
        "key": job.key,
        "attempts": f"{job.attempts} of {job.max_attempts}",
        "created": words.clock(job.created_at),
        "finished": words.clock(job.finished_at),
        "worker": job.worker,
        "chain": chain and f"step {chain.step} of {chain.steps}; it is at job {chain.latest}",
        "notify": job.notify,
        "parent": job.parent,
        "led to": ", ".join(f"{one.id} ({one.type}, {one.status})" for one in job.children),
        "inputs": ", ".join(f"{role}={file.name}" for role, file in job.inputs.items()),
        "outputs": ", ".join(f"{r}={f.name} ({words.size(f.size)})" for r, f in job.files.items()),
        "meta": value(job.meta),
        "payload": value(job.payload),
        "result": value(job.result),
        "error": job.error,
    }


@click.command()
@id_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends; exit 1 unless done.")
@json_option
def logs(job_id: int, follow: bool, as_json: bool) -> None:
    """Print what a job's programs have printed. Its type needs report_output."""

    async def read(client: Client) -> None:
        attempt = 1
        async for page in client.follow(job_id):
            client.retry_for = RIDE_OUT_S
            if not (page.enabled or page.pieces):
                message = "this job's type keeps its output on the worker; set report_output = true"
                raise Failure(message, Exit.REFUSED)
            if page.truncated:
                click.echo("[earlier output is no longer kept]", err=True)
            for piece in page.pieces:
                if as_json:
                    print_json(piece)
                    continue
                if attempt != piece.attempt:
                    click.echo(f"[attempt {(attempt := piece.attempt)}]", err=True)
                click.echo(words.plain_lines(piece.text), nl=False)
            if not follow:
                return
        if (job := await client.get(job_id)).status in ("failed", "cancelled"):
            raise Failure(words.bad_ending(job).partition("\n")[0])

    ask(read)


@click.command()
@ids_argument
@json_option
def retry(job_ids: tuple[int, ...], as_json: bool) -> None:
    """Queue failed or cancelled jobs again."""
    _act_on_each(job_ids, as_json, lambda client: client.retry)


@click.command()
@ids_argument
@json_option
def cancel(job_ids: tuple[int, ...], as_json: bool) -> None:
    """Cancel jobs, and stop those that are running."""
    _act_on_each(job_ids, as_json, lambda client: client.cancel)


@click.command()
@ids_argument
@json_option
def replay(job_ids: tuple[int, ...], as_json: bool) -> None:
    """Send deliveries that have ended again."""
    _act_on_each(job_ids, as_json, lambda client: client.replay)


def _act_on_each(
    job_ids: tuple[int, ...],
    as_json: bool,
    action: Callable[[Client], Callable[[int], Awaitable[Job]]],
) -> None:
    """One that is refused does not stop the rest."""
    from app.client import Refused

    async def act(client: Client) -> bool:
        all_well = True
        for job_id in dict.fromkeys(job_ids):
            try:
                job = await action(client)(job_id)
            except Refused as refused:
                if exit_code_of(refused) != Exit.REFUSED:
                    raise
                click.echo(f"Error: {job_id}: {printable(refused.message)}", err=True)
                all_well = False
                continue
            print_either(as_json, job, f"job {job.id} is {job.status}")
        return all_well

    if not ask(act):
        raise SystemExit(Exit.REFUSED)
