"""Checks of what a worker's jobs need from its machine."""

import dataclasses
import subprocess
from collections.abc import Iterator, Sequence

from app.doctor.findings import Finding, failed, ok, refused, skipped, warning
from app.errors import StartupError
from app.jobs.job_type import JobType
from app.jobs.registry import Registry
from app.settings import WorkerSettings
from app.wire import LARAVEL_JOB
from app.worker.worker import offered_types

_PACKAGES = {
    "pdfinfo is": "Debian's poppler-utils",
    "soffice is": "Debian's libreoffice-writer",
    "faster_whisper is": 'the "transcribe" extra',
}


def check_programs(
    settings: WorkerSettings, registry: Registry, languages: Sequence[str]
) -> tuple[Registry, list[Finding]]:
    """The types that a worker here would offer, and what keeps it from others."""
    try:
        offered = offered_types(settings, registry)
    except StartupError as error:
        offered, found = Registry(), [refused("programs", error)]
    else:
        found = [ok("programs", f"it can run {', '.join(offered)}")]
    for name in settings.worker_types or registry:
        if name in registry and name not in offered:
            found += _lacking(dataclasses.replace(registry[name], settings=settings), settings)
    if "doc.index" in offered:
        found.append(_check_ocr(offered["doc.index"], languages))
    elif languages:
        found.append(failed("ocr", "doc.index cannot run here", "install what it needs"))
    return offered, found


def _lacking(job_type: JobType, settings: WorkerSettings) -> Iterator[Finding]:
    reason, is_named = job_type.why_not_here(), job_type.name in settings.worker_types
    is_hubs = job_type.name == LARAVEL_JOB
    is_for_others = job_type.handler is None or (is_hubs and not settings.queue_worker_allowed_root)
    if reason is None or (is_for_others and not is_named):
        return
    package = next((name for lacking, name in _PACKAGES.items() if lacking in reason), None)
    detail = f"{job_type.name}: {reason}" + (f" (it comes with {package})" if package else "")
    if is_named or is_hubs or not job_type.built_in:
        yield failed("programs", detail, "provide it, or set WORKER_TYPES to the other types")
    else:
        yield skipped("programs", detail)


def _check_ocr(job_type: JobType, languages: Sequence[str]) -> Finding:
    report = failed if languages else warning
    if not (tesseract := job_type.find_program("tesseract")):
        detail = "tesseract is not on PATH, so doc.index fails on scans"
        return report("ocr", detail, "install Debian's tesseract-ocr")
    listed = subprocess.run(
        [tesseract, "--list-langs"], env=job_type.environment, capture_output=True, text=True
    )
    installed = [name for name in listed.stdout.splitlines()[1:] if name != "osd"]
    if missing := [name for name in languages or ["eng"] if name not in installed]:
        packages = " ".join(f"tesseract-ocr-{name.lower().replace('_', '-')}" for name in missing)
        return report(
            "ocr", f"Tesseract lacks {', '.join(missing)}", f"install Debian's {packages}"
        )
    return ok("ocr", f"Tesseract has {', '.join(installed)}")
