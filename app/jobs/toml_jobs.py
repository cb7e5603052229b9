"""Job types written in jobs.toml: any program, with no Python."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw

from app.errors import StartupError, did_you_mean
from app.jobs.context import Context
from app.jobs.failures import Failure
from app.jobs.job_type import JobType, Options, Text, read_options
from app.jobs.payload_fields import PLACEHOLDER, fill
from app.jobs.toml_text import parse_toml
from app.wire import FILE_ROLE

_SECTIONS = {"jobs", "destinations", "hooks", "schedules", "alerts"}


class Program(Options, frozen=True):
    run: Annotated[
        list[Text],
        Meta(
            min_length=1,
            description='the program and each argument as a text of its own: ["sleep", "5"]',
        ),
    ] = []
    stdin: Annotated[str, Meta(description='a text such as "{payload.text}"')] = ""
    result: Annotated[Literal["text", "json"], Meta(description='"text" or "json"')] = "text"

    def placeholders(self, start: str) -> list[str]:
        found = (name for text in (*self.run, self.stdin) for name in PLACEHOLDER.findall(text))
        return [name for name in dict.fromkeys(found) if name.startswith(start)]

    def roles(self, side: Literal["in.", "out."]) -> list[str]:
        return [name.removeprefix(side) for name in self.placeholders(side)]


def read_document(file: Path) -> dict[str, Any]:
    document = parse_toml(file)
    for section in document.keys() - _SECTIONS:
        raise StartupError(f"{file}: {section} is not known; {did_you_mean(section, _SECTIONS)}")
    return document


def named_tables(document: dict[str, Any], section: str, file: Path) -> dict[str, dict[str, Any]]:
    """Each destination, hook or schedule, by name, not yet checked."""
    tables, line = document.get(section, {}), f"a line like [{section}.name]"
    if not isinstance(tables, dict):
        raise StartupError(f"{file}: {section}: start each with {line}")
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise StartupError(f"{file}: {section}.{name}: put it below {line}")
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", name):
            raise StartupError(
                f"{file}: [{section}.{name!r}]: name it with up to 64 letters, digits, _ . and -"
            )
    return tables


def read_tables(document: dict[str, Any], file: Path) -> dict[str, dict[str, Any]]:
    """Each job's table, by name, not yet checked."""
    tables = document.get("jobs", {})
    if not isinstance(tables, dict):
        raise StartupError(f'{file}: jobs: start each job with a line like [jobs."text.upper"]')
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise StartupError(f'{file}: jobs.{name}: put it below a line like [jobs."text.upper"]')
        for key, value in table.items():
            if isinstance(value, dict) and (
                "run" in value or (key not in Program.__struct_fields__ and len(table) == 1)
            ):
                raise StartupError(
                    f'{file}: jobs.{name}.{key} is not an option; if "{name}.{key}" is the '
                    f'name of a job, it needs quotes: [jobs."{name}.{key}"]'
                )
    return tables


def read_table(name: str, table: dict[str, Any], file: Path) -> JobType:
    """A program; or, without `run`, a type that has options only."""
    where = f'{file}: [jobs."{name}"]'
    program = read_options(table, Program, where)
    if not program.run:
        for key in table.keys() - Options.__struct_fields__:
            raise StartupError(f'{where}: {key} needs a program; add run = ["program", ...]')
        return JobType(name, read_options(table, Options, where), None, file)
    _check_placeholders(program, where)
    _check_files(program, where)
    inputs = program.roles("in.")

    async def run(ctx: Context, payload: Raw) -> object:
        argv, stdin = program.run, program.stdin
        values = ctx.job_type.fields.read(payload)
        for role in inputs:
            values[f"in.{role}"] = str(await ctx.input(role))
        for role in program.outputs:
            values[f"out.{role}"] = str(ctx.output(role))
        if values:
            argv, stdin = [fill(argument, values) for argument in argv], fill(stdin, values)
        done = await ctx.run(*argv, stdin=stdin)
        if program.result == "text":
            return {"stdout": done.stdout}
        try:
            return msgspec.json.decode(done.stdout, type=Raw)
        except msgspec.DecodeError, RecursionError:
            problem = 'the program did not print valid JSON, as result = "json" requires'
            raise Failure(problem, done.output, fatal=False) from None

    options = msgspec.structs.replace(
        program,
        requires=[program.run[0], *program.requires],
        inputs=list(dict.fromkeys([*inputs, *program.inputs])),
    )
    return JobType(name, options, run, file, placeholders=program.placeholders("payload"))


def _check_files(program: Program, where: str) -> None:
    for role in program.roles("in."):
        if not re.fullmatch(FILE_ROLE, role):
            raise StartupError(f"{where}: {{in.{role}}}: name a file with letters, digits, _ and -")
    for role in program.roles("out."):
        if role not in program.outputs:
            raise StartupError(
                f'{where}: {{out.{role}}} needs its file name; add outputs = {{ {role} = "x.pdf" }}'
            )
    for role in program.outputs.keys() - program.roles("out."):
        raise StartupError(f"{where}: outputs.{role}: give the program its path, as {{out.{role}}}")


def _check_placeholders(program: Program, where: str) -> None:
    if PLACEHOLDER.search(program.run[0]):
        raise StartupError(f"{where}: run: a producer may not choose the program; name it here")
    for text in (*program.run, program.stdin):
        for key in program.params:
            named = f"{{{key}}}" in text or re.search(rf"{{\s*payload\.{re.escape(key)}\s*}}", text)
            if named and not {key, f"payload.{key}"} & set(program.placeholders("payload")):
                raise StartupError(f"{where}: to use params.{key}, write exactly {{payload.{key}}}")
    for argument in program.run:
        for name in PLACEHOLDER.findall(argument):
            key = name.removeprefix("payload.")
            if name.startswith("payload") and key not in program.params:
                raise StartupError(
                    f"{where}: run uses {{{name}}}, so params needs a pattern for it, or a "
                    f"producer could pass any option or path; add params = "
                    f"{{ \"{key}\" = '\\w+' }}, or send the value through stdin"
                )
