"""`towline submit` and `towline wait`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from app.commands.base import ask, ids_argument, json_option, plain_text, seconds, timeout_option

if TYPE_CHECKING:
    from app.client import Client

_out_option = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Save the outputs here, overwriting nothing.",
)


@click.command()
@click.argument("job_type", metavar="TYPE", type=plain_text)
@click.option("--payload", default="{}", metavar="JSON", help="Or @FILE, or - for stdin.")
@click.option(
    "--file",
    "files",
    multiple=True,
    metavar="[NAME=]PATH",
    help='An input; NAME is "source" unless given. A folder makes a job of each file in it.',
)
@click.option("--wait", "waits", is_flag=True, help="Wait for the end, and print the result.")
@_out_option
@timeout_option
@click.option("--then", multiple=True, metavar="TYPE|JSON", help="A further step. Can be repeated.")
@click.option("--notify", type=plain_text, metavar="DESTINATION", help="Tell it of the end.")
@click.option("--queue", type=plain_text, metavar="NAME")
@click.option(
    "--group", type=plain_text, metavar="NAME", help="A customer or a tenant. Groups take turns."
)
@click.option("--name", type=plain_text, metavar="NAME", help="A label to list it by.")
@click.option(
    "--key",
    type=plain_text,
    metavar="KEY",
    help="Submitting it again with this key makes no new job.",
)
@click.option("--priority", type=int, help="0 (first) to 255.")
@click.option("--delay", type=seconds, metavar="SECONDS")
@click.option("--max-attempts", type=int)
@click.option("--job-timeout", type=seconds, metavar="SECONDS", help="How long an attempt may run.")
@click.option("--meta", metavar="JSON", help="Your own, which is shown on the job.")
@json_option
def submit(
    job_type: str,
    payload: str,
    files: tuple[str, ...],
    waits: bool,
    out: Path | None,
    timeout: float | None,
    then: tuple[str, ...],
    job_timeout: float | None,
    meta: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Post a job, or one for each file of a folder.

    --out and --timeout imply --wait. Then the exit code is 1 if a job fails or is cancelled.
    """
    from msgspec import Raw

    from app.client import NewJob
    from app.commands import saving
    from app.commands.bar import Bar
    from app.commands.collecting import Collector
    from app.commands.payloads import read_json
    from app.commands.submitting import Inputs, Submitter

    waits = waits or out is not None or timeout is not None

    def step(text: str) -> Any:
        is_json = text.lstrip().startswith(("{", "@"))
        return Raw(read_json(text, "--then")) if is_json else {"type": plain_text(text)}

    job = NewJob(job_type, Raw(read_json(payload, "--payload")), timeout=job_timeout, **options)
    job.meta = None if meta is None else Raw(read_json(meta, "--meta"))
    job.then = [step(text) for text in then] or None

    async def work(client: Client) -> None:
        with Bar() as bar:
            inputs = Inputs.of(files, bar)
            if out:
                saving.prepare(out)
            posted = await Submitter(client, bar, job, inputs, as_json, waits).submit()
            if waits:
                await Collector(client, bar, out, as_json).collect(posted, timeout)

    ask(work)


@click.command()
@ids_argument
@_out_option
@timeout_option
@json_option
def wait(job_ids: tuple[int, ...], out: Path | None, timeout: float | None, as_json: bool) -> None:
    """Wait for jobs to end, and fetch their results and outputs."""
    from app.commands import saving
    from app.commands.bar import Bar
    from app.commands.collecting import Collector

    async def work(client: Client) -> None:
        if out:
            saving.prepare(out)
        await client.get(job_ids[0])  # A web that is not there at all is not waited for.
        with Bar() as bar:
            await Collector(client, bar, out, as_json).collect(dict.fromkeys(job_ids), timeout)

    ask(work)
