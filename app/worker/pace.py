"""How long a type's jobs have been taking on this worker, and what follows for claiming them."""

from dataclasses import dataclass

from app.jobs.job_type import JobType

FETCH_MARGIN = 1.5
_MOST_FETCHES_PER_SLOT = 8


@dataclass(slots=True)
class Pace:
    job_type: JobType
    once: bool  # By this worker's definition or by the web's.
    mean_s: float | None = None
    waiting: int = 0
    fetch_s: float | None = None  # For their inputs, if they have had any.

    @property
    def has_inputs(self) -> bool:
        return bool(self.job_type.options.inputs or self.fetch_s)

    def cost(self, horizon_s: float, least: float) -> float:
        if self.mean_s is None or self.once:
            return 1
        if self.fetch_s is None:
            return min(max(self.mean_s / horizon_s, least), 1)
        return min(max(max(self.mean_s, self.fetch_s) / horizon_s, 1 / _MOST_FETCHES_PER_SLOT), 1)

    def is_ending(self, elapsed_s: float) -> bool:
        """Whether a job will be over by the time that the next one's inputs could be here."""
        if self.mean_s is None or self.fetch_s is None or self.once:
            return False
        return abs(self.mean_s - elapsed_s) <= FETCH_MARGIN * self.fetch_s
