"""The training loop, for pretraining and fine-tuning alike. Every rank runs all of it.

Read from the top: `train` is a whole run, and `Trainer.train_phase` is the loop. One step is in step.py.
"""

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from bertforge.kernels.selection.devices import DTYPES
from bertforge.model.hf_names import count_parameters
from bertforge.model.huggingface import build_model, view_of
from bertforge.preprocessing.hashing import hash64
from bertforge.train import hardware
from bertforge.train.budget import measuring
from bertforge.train.budget.sizing import fit_to_hours
from bertforge.train.budget.spending import Spending, command_start, steps_after
from bertforge.train.budget.timings import Timings
from bertforge.train.checkpoint import checkpoints
from bertforge.train.checkpoint.export import export_checkpoint
from bertforge.train.checkpoint.saver import FixedContent, Saver
from bertforge.train.checkpoint.state import TrainingState, restore_state
from bertforge.train.data.order import RankBatch
from bertforge.train.data.streaming import StoreFault
from bertforge.train.distributed import signals
from bertforge.train.distributed.engine import WEIGHTS, Engine
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.distributed.watchdog import watchdog
from bertforge.train.monitor.health import Health
from bertforge.train.monitor.speed import SpeedMeter
from bertforge.train.monitor.tracking import Tracker
from bertforge.train.objectives.objective import Validation
from bertforge.train.plan import Phase, Plan
from bertforge.train.probing.probe import Probe, is_probed
from bertforge.train.probing.prober import Prober
from bertforge.train.run_folder import RunFolder
from bertforge.train.startup import announce, choose_kernels, find_start
from bertforge.train.step import StepResult, train_step
from bertforge.train.tuning.choice import Choice

log = logging.getLogger(__name__)

_STOPPED = "saved step %d and stopped, as asked. The same command resumes the run."


def train(
    plan: Plan, folder: RunFolder, ranks: Ranks, started: float | None = None, probe: Probe | None = None
) -> None:
    """Starts or resumes the run, trains it and exports it. Start-up counts from `started`, or the process's start."""
    started = command_start() if started is None else started
    with ExitStack() as resources:
        trainer = Trainer(plan, folder, ranks, resources, started)
        trainer.preflight(probe)
        if not trainer.plan.is_sized:
            with watchdog(ranks, plan.settings.hang_seconds):
                trainer.fit_to_gpu_hours()
        plan = trainer.plan
        announce(plan, trainer.choices, trainer.prober, ranks)
        trainer.start_tracking(resources)
        with watchdog(ranks, plan.settings.hang_seconds):
            if trainer.tracker:
                trainer.tracker.record_start(trainer.state.step, started)
            if plan.init and trainer.state.step == 0 and not plan.config.head.outputs:
                trainer.validate_init()
            trainer.probe_if_due(is_saved=True)  # of init, or one that the last start did not finish
            for phase, choice in trainer.choices.items():
                with hardware.explaining_out_of_memory(choice.micro_batch_tokens):
                    trainer.train_phase(phase)
            trainer.state.warn_if_worse_than_init()
            if ranks.is_rank_zero:
                step = (plan.exports_best and trainer.state.best_step) or plan.last_step
                export_checkpoint(checkpoints.path_of(folder.checkpoints, step), folder.model)
            ranks.barrier()  # or ranks that had exited cleanly could hide a failed export from srun


class Trainer:
    """What a rank keeps between steps. The loop comes first, and the set-up last."""

    plan: Plan
    choices: dict[Phase, Choice]  # for the phases that are still to run
    _saver: Saver
    prober: Prober | None = None
    state: TrainingState
    tracker: Tracker | None  # only rank 0 has one

    def train_phase(self, phase: Phase) -> None:
        state, ranks, settings, objective = self.state, self._ranks, self.plan.settings, phase.objective
        if state.data != objective.fingerprint:  # a new phase, or a branch on other shards, starts at the first row
            state.data, state.place, state.health = objective.fingerprint, 0, Health()
        if (state.best_step or 0) <= phase.steps_before:  # a loss on rows of another length is no measure for these
            state.best_loss = None
        choice = self.choices[phase]
        self._engine.use(choice.kernels)
        self._engine.use_config(self.plan.config_at(phase.last_step))
        steps_left = phase.last_step - state.step + steps_after(phase, self.plan)
        speed = SpeedMeter(self.plan.config, ranks.size * self._peak_tflops * 1e12, steps_left)

        for batch in speed.timed(self._batches(phase)):
            state.count_step(batch.row_lengths, objective.seq_len)
            torch.manual_seed(int(hash64(settings.seed, state.step, ranks.rank)[0]))  # for dropout
            lr = phase.lr_at(state.step)
            result = train_step(self._engine, objective, batch, lr, ranks, self._flags)
            self._log_and_check_health(phase, batch, lr, result, speed)
            self._saver.raise_failure()

            is_best, flags = False, result.flags
            if objective.can_validate and phase.is_due(state.step, phase.validate_every):
                is_best = state.note_validation(self._validate(phase)) and settings.checkpoint.best
                flags = ranks.any(self._flags())  # again, since time has passed
            save_is_overdue, stop, interrupted = flags

            is_routine = save_is_overdue or phase.is_due(state.step, settings.checkpoint.every)
            ends_a_stage = state.step in (phase.last_step, self.plan.before_decay)
            saves = (is_routine and not state.health.is_suspect) or is_best or stop or ends_a_stage
            if saves:
                with self._timed("save"):
                    self._saver.save(state, wait=stop or state.step == self.plan.last_step)
            if stop and state.step < self.plan.last_step:
                log.info(_STOPPED, state.step)
                raise signals.Stopped(interrupted)
            self.probe_if_due(is_saved=saves)  # after the save, which then survives whatever befalls the probe
        log.info("length %d: %s", objective.seq_len, speed.summary())

    def _batches(self, phase: Phase) -> Iterator[RankBatch]:
        """A store that fails for good ends the run, but costs it no step."""
        state, first_step = self.state, self.state.step
        try:
            yield from phase.batches(state.step, state.place, self._ranks, self.choices[phase].micro_batch_tokens)
        except StoreFault as fault:
            if state.step == first_step or state.health.is_suspect:
                raise
            if state.step != self._saver.latest_step:
                self._saver.save(state, wait=True)
            raise StoreFault(f"{fault} Step {state.step:,} is saved, and the same command resumes from it.") from None

    def _flags(self) -> list[bool]:
        """(a save is overdue, this rank was told to stop, it was told so by Ctrl-C)"""
        return [self._saver.is_overdue, bool(signals.received), signals.was_interrupted()]

    def _log_and_check_health(
        self, phase: Phase, batch: RankBatch, lr: float, result: StepResult, speed: SpeedMeter
    ) -> None:
        state, settings, unigram_loss = self.state, self.plan.settings, phase.objective.unigram_loss
        masked_tokens = result.counts[0] if phase.objective.mask_rate else 0
        speed.count_step(batch.row_lengths, masked_tokens)
        if self.tracker:
            if phase.is_due(state.step, settings.log_every):
                skipped = state.step - self._engine.updates
                update = {"grad_norm": result.grad_norm, "lr": lr, "skipped_steps": skipped, "tokens": state.tokens}
                if unigram_loss is not None:
                    update["unigram_loss"] = unigram_loss
                if result.fp8_losses:
                    update |= result.fp8_losses.metrics
                cost = {"gpu_hours": self._spending.gpu_hours, "hours_left": speed.hours_left}
                self.tracker.record_training(state.step, result.metrics | update | speed.report() | cost)
            self.tracker.count_step()
        state.health.note_update(state.step, result.grad_norm is None, self._engine.scales_loss, settings.health)
        if result.fp8_losses and result.grad_norm is not None:
            state.health.note_fp8(state.step, result.fp8_losses)
        to_beat, rows_are_short = unigram_loss if masked_tokens else None, self.plan.has_short_rows(state.step)
        state.health.note_metrics(state.step, result.metrics, to_beat, settings.health, rows_are_short)

    def _validate(self, phase: Phase, record: bool = True) -> Validation:
        with self._timed("validation"):
            validation = phase.objective.validate(self._engine, self.choices[phase].micro_batch_tokens, self._ranks)
        if self.tracker and record:
            self.tracker.record_validation(self.state.step, validation)
        return validation

    @contextmanager
    def _timed(self, event: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.tracker:
            self.tracker.record_event(event, self.state.step, time.perf_counter() - start)

    def probe_if_due(self, is_saved: bool) -> None:
        """A request to stop cuts the probe short, and the run's next start makes up for it."""
        step = self.state.step
        if not (self.prober and is_probed(self.plan, step)):
            return
        self._engine.use_config(self.plan.config_at(step))  # at a start, no phase has set it yet
        try:
            self.prober.run(step, self.tracker)
        except signals.Stopped:
            if not is_saved:
                with self._timed("save"):
                    self._saver.save(self.state, wait=True)
            self._saver.join()
            log.info(_STOPPED if step else "stopped at step %d, as asked. The same command starts again.", step)
            raise

    def validate_init(self) -> None:
        """The first phase's loss begins the logged curve, and the last phase's is what the run must end below."""
        for phase, choice in self.choices.items():
            if phase.objective.can_validate:
                self._engine.use(choice.kernels)
                validation = self._validate(phase, record=phase is self.plan.phases[0])
                if phase is self.plan.phases[-1]:
                    self.state.init_loss = validation.loss

    def preflight(self, probe: Probe | None) -> None:
        """Whatever would go wrong on the run's first day in phase 2, or at its first save or probe, ends it now."""
        engine, ranks = self._engine, self._ranks
        engine.model.train()
        for phase, choice in self.choices.items():
            objective, max_tokens = phase.objective, choice.micro_batch_tokens
            engine.use(choice.kernels)
            with hardware.explaining_out_of_memory(max_tokens), engine.passes():
                micro_batch = objective.largest_micro_batch(-(-phase.batch_size // ranks.size), max_tokens)
                losses, _ = objective.loss_sums(engine.model, engine.kernels, micro_batch, ranks.device)
                engine.accumulate(losses.sum() * 0, is_last=False)  # adds nothing to the first step's gradient
        if self.choices:
            self._saver.trial_save(self.state)
        if probe:
            self.prober = Prober(probe, engine, self._saver.fixed.frozen, ranks)
            self.prober.trial(must_work=not self.state.step or bool(self._branch_point))

    def fit_to_gpu_hours(self) -> None:
        """Times real steps, at a learning rate of 0, and gives each phase the steps that the budget buys."""
        engine, ranks, counters = self._engine, self._ranks, self._engine.counters()
        allowances = measuring.seconds_to_measure(self.plan, ranks)
        log.info("timing steps, to see how many fit in gpu_hours")
        steps, validations = [], []
        for (phase, choice), seconds in zip(self.choices.items(), allowances, strict=True):
            objective, max_tokens = phase.objective, choice.micro_batch_tokens
            engine.use(choice.kernels)
            with hardware.explaining_out_of_memory(max_tokens):
                take_step = partial(train_step, engine, objective, lr=0.0, ranks=ranks)
                steps.append(measuring.step_seconds(phase, take_step, max_tokens, seconds, ranks))
                validations.append(measuring.validation_seconds(phase, engine, max_tokens, steps[-1], ranks))
        measuring.undo_steps(engine, counters, self._branch_point)

        # Rank 0's figures, so that all ranks come to the same steps, or to the same error.
        (save_stop, save_write), spent = ranks.broadcast((self._saver.trial_seconds, self._spending.gpu_hours))
        timings = Timings(steps, validations, save_stop, save_write, self.prober.seconds if self.prober else 0.0)
        self.plan = fit_to_hours(self.plan, timings, ranks.size, spent, self._branch_point)
        phases = zip(self.plan.phases, self.choices.values(), strict=True)
        self.choices = {phase: choice for phase, choice in phases if phase.last_step > self.state.step}
        ends = [phase.last_step for phase in self.plan.phases]
        self._saver.fixed = dataclasses.replace(
            self._saver.fixed, job=self.plan.identity(), phase_ends=ends, before_decay=self.plan.before_decay
        )
        if ranks.is_rank_zero:
            self._run_id = self._folder.start(self.plan, self.state.step, [], self._branch_point)

    def start_tracking(self, resources: ExitStack) -> None:
        if not self._ranks.is_rank_zero:
            return
        plan, folder, settings, steps_done = self.plan, self._folder, self.plan.settings, self.state.step
        self._spending.record(folder, steps_done)  # before the tracker drops the metrics of lost steps
        resources.callback(lambda: self._spending.record(folder, self.state.step))
        tracker = Tracker(folder.metrics, folder.events, steps_done, plan.last_step, settings.profile_steps)
        self.tracker = resources.enter_context(tracker)
        self.tracker.connect(settings, self._run_id, dataclasses.asdict(settings) | {"resolved": self._resolved})
        resources.enter_context(self._saver)  # which ends first: a checkpoint matters more than W&B's last rows

    def __init__(self, plan: Plan, folder: RunFolder, ranks: Ranks, resources: ExitStack, started: float) -> None:
        """Locks the folder, chooses the kernels, and builds the model and its optimizer, from a checkpoint if any."""
        self._folder, self._ranks, settings = folder, ranks, plan.settings
        start = find_start(plan, folder, ranks, resources)
        self.plan = plan = start.plan
        self._branch_point, self._spending = start.branch_point, Spending(start.gpu_hours, started, ranks)
        checkpoint = start.own_checkpoint or start.branch_point

        precision = hardware.choose_precision(settings.precision, ranks.device)
        dtype = DTYPES[precision]
        self._peak_tflops = settings.peak_tflops or hardware.peak_tflops(ranks.device, dtype)
        steps_done = checkpoints.read_state(checkpoint)["step"] if checkpoint else 0
        kernels, self.choices = choose_kernels(plan, dtype, steps_done, folder, ranks)

        torch.manual_seed(settings.seed)
        weights = plan.starting_weights(checkpoint)
        model = build_model(plan.config, kernels, weights, plan.frozen, settings.activation_checkpointing)
        frozen = {one.name: view_of(model, one).clone() for one in plan.frozen_tensors() if ranks.is_rank_zero}
        self._engine = Engine(
            model,
            ranks,
            settings.optimizer,
            settings.zero,
            dtype,
            settings.clip_norm,
            plan.has_pairs,
            settings.deepspeed,
            plan.first_fp8_layer,
        )
        self._engine.restore(WEIGHTS, weights)  # DeepSpeed made its fp32 copy from the rounded model
        self.state = TrainingState(longest_trained=plan.init.longest_trained if plan.init else 0)
        if checkpoint:
            self.state = restore_state(checkpoint, self._engine, is_branch=not start.own_checkpoint)
        ranks.stop_if_asked()

        self.tracker = None
        if ranks.is_rank_zero:
            resolved = {"parameters": count_parameters(plan.config), "ranks": ranks.size, "device": ranks.device.type}
            resolved |= {"precision": precision, "kernels": kernels.name, "peak_tflops": self._peak_tflops}
            summary = "{parameters:,} parameters; ranks={ranks} device={device} precision={precision} kernels={kernels}"
            log.info(summary.format(**resolved))
            if checkpoint:
                log.info("resuming from %s", checkpoint)
            tunings = [one.tuning for one in self.choices.values() if one.tuning]
            self._run_id, self._resolved = folder.start(plan, steps_done, tunings, start.branch_point), resolved
        phase_ends, origin = [phase.last_step for phase in plan.phases], folder.origin if ranks.is_rank_zero else {}
        fixed = FixedContent(plan.tokenizer, frozen, plan.identity(), phase_ends, plan.before_decay, origin)
        self._saver = Saver(self._engine, ranks, folder.checkpoints, settings.checkpoint, fixed, start.check_lock)
