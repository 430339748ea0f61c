"""From how long each part of a run takes, measured or estimated, to how long the run takes."""

from dataclasses import dataclass

from bertforge.train.plan import Phase, Plan
from bertforge.train.probing.probe import probe_every

_EXIT_SECONDS = 2.0  # for W&B's last rows, and for the ranks to end


@dataclass(frozen=True)
class Timings:
    """In seconds on the clock. The lists have an entry for each phase."""

    step: list[float]
    validation: list[float]
    save_stop: float = 0.0  # for which a save holds training up
    save_write: float = 0.0  # for which it goes on in the background
    probe: float = 0.0

    def per_step(self, plan: Plan) -> list[float]:
        """Each phase's step, with its share of the validations, probes and saves that recur."""
        return [self._per_step(plan, *own) for own in zip(plan.phases, self.step, self.validation, strict=True)]

    def _per_step(self, plan: Plan, phase: Phase, step: float, validation: float) -> float:
        validate_every = phase.validate_every if phase.objective.can_validate else 0
        seconds = step + (validation / validate_every if validate_every else 0)
        if every := probe_every(plan):
            seconds += self.probe / every
        # While a run improves, every validation is its best so far, and is saved.
        intervals = plan.settings.checkpoint.every, validate_every if plan.settings.checkpoint.best else 0
        if save_every := min(filter(None, intervals), default=0):
            seconds = max(seconds, self.save_write / save_every)  # a save waits for the one before it
            seconds += self.save_stop / save_every
        return seconds

    def once(self, plan: Plan, is_at_first_step: bool) -> float:
        """What does not grow with the steps, apart from start-up."""
        rounds = 2 if plan.init and is_at_first_step else 1  # each phase ends with a validation, and init gets one
        last_save_and_export = 2 * self.save_write
        probes = len(self.step) + bool(plan.init or plan.resume_from)  # one at each phase's end, and one at the start
        checks = rounds * sum(self.validation) + probes * self.probe
        return checks + len(self.step) * self.save_stop + last_save_and_export + _EXIT_SECONDS
