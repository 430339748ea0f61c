"""The pretraining loop of one rank."""

import logging
from pathlib import Path
from typing import Any

import torch

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.text import read_json
from bertforge.kernels.backend import select_kernels
from bertforge.model import huggingface
from bertforge.model.pretraining import BertForPretraining
from bertforge.model.published import count_parameters, published_tensors
from bertforge.preprocessing.draws import draw
from bertforge.train import checkpoints, hardware
from bertforge.train.engine import MOMENTS, WEIGHTS, Engine
from bertforge.train.loader import read_shares
from bertforge.train.plan import Phase, Plan
from bertforge.train.ranks import Ranks
from bertforge.train.run_folder import RunFolder
from bertforge.train.speed import SpeedMeter
from bertforge.train.steps import train_step, validate
from bertforge.train.tracking import Tracker

log = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 20  # fp16 may need 16 while its loss scale comes down


class Trainer:
    def __init__(self, plan: Plan, ranks: Ranks, checkpoint: Path | None) -> None:
        self._plan, self._ranks = plan, ranks
        settings, config = plan.settings, plan.config
        self._precision = hardware.choose_precision(settings.precision, ranks.device)
        self._dtype = hardware.DTYPES[self._precision]
        may_fall_back = ranks.size == ranks.local_size if settings.kernel_fallback is None else settings.kernel_fallback
        work = config.workload(self._dtype)
        self._kernels = select_kernels(settings.kernels, work, ranks.device, may_fall_back, ranks.first_problem)
        if ranks.device.type == "cpu":
            hardware.keep_freed_memory()
        self._peak_tflops = settings.peak_tflops or hardware.peak_tflops(ranks.device, self._dtype)

        source = ModelSource(str(checkpoint), "checkpoint") if checkpoint else plan.init
        weights = huggingface.read_weights(source, config) if source else {}
        if source and (missing := [tensor.name for tensor in published_tensors(config) if tensor.name not in weights]):
            log.warning("%s lacks these tensors, which start afresh: %s", source, ", ".join(missing))
        torch.manual_seed(settings.seed)
        model = BertForPretraining(config, self._kernels)
        model.encoder.recompute = settings.activation_checkpointing
        huggingface.set_weights(model, weights)
        self._engine = Engine(
            model, ranks, settings.optimizer, settings.zero, self._dtype, settings.clip_norm, plan.has_pairs
        )
        self._engine.restore(WEIGHTS, weights)  # DeepSpeed made its fp32 copy from the rounded model

        self.step = self._skipped = self._skipped_in_a_row = 0
        if checkpoint:
            state = read_json(checkpoint / checkpoints.STATE)
            self.step, self._skipped = state["step"], state["step"] - state["updates"]
            self._engine.restore_counters(state)
            for name in MOMENTS:
                self._engine.restore(name, checkpoints.read_moment(checkpoint, name))

    def describe(self) -> dict[str, Any]:
        """What the run chose for itself."""
        return {
            "parameters": count_parameters(self._plan.config),
            "ranks": self._ranks.size,
            "device": self._ranks.device.type,
            "precision": self._precision,
            "kernels": self._kernels.name,
            "peak_tflops": round(self._peak_tflops, 4),
        }

    def _micro_batch_tokens(self, phase: Phase) -> int:
        settings, shards, ranks = self._plan.settings, phase.shards, self._ranks
        kind = hardware.StepKind(ranks.device.type, self._dtype, self._kernels.name, settings.activation_checkpointing)
        return settings.micro_batch_tokens or hardware.micro_batch_tokens(
            self._plan.config, shards.seq_len, shards.settings["mask_rate"], kind, ranks
        )

    def _count_skip(self, skipped: bool) -> None:
        self._skipped += skipped
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if self._skipped_in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise UserError(
                f"the gradient was not finite for {_MOST_SKIPS_IN_A_ROW} steps in a row, up to step {self.step}. "
                "Lower optimizer.lr or raise warmup, and start again in another out."
            )
        if skipped and self._dtype != torch.float16:
            log.warning("step %d was skipped: its gradient is not finite", self.step)

    def _save(self, folder: Path, phase: Phase) -> None:
        plan = self._plan
        weights, moments = self._engine.gather(WEIGHTS), {name: self._engine.gather(name) for name in MOMENTS}
        if self._ranks.is_first:
            longest = plan.config.max_positions if plan.init else phase.shards.seq_len
            state = {"step": self.step, "longest_trained": longest, **self._engine.counters()}
            checkpoints.write_checkpoint(folder, plan.config, plan.tokenizer, weights, moments, state)
            checkpoints.prune(folder, plan.settings.checkpoint.keep, [one.last_step for one in plan.phases])
        self._ranks.wait_for_all()

    def _train(self, phase: Phase, most_tokens: int, folder: Path, tracker: Tracker | None) -> None:
        settings, ranks, shards = self._plan.settings, self._ranks, phase.shards
        batches = map(phase.rows_of, range(self.step + 1, phase.last_step + 1))

        def due(every: int) -> bool:
            return self.step == phase.last_step or (every > 0 and self.step % every == 0)

        speed = SpeedMeter(self._plan.config, ranks.size * self._peak_tflops * 1e12)
        for share in speed.timed(read_shares(shards.train, batches, ranks, most_tokens)):
            self.step += 1
            torch.manual_seed(int(draw(settings.seed, self.step, ranks.rank)[0]))  # for dropout
            lr = phase.lr_at(self.step)
            result = train_step(self._engine, share, lr, ranks)
            self._count_skip(result.grad_norm is None)
            speed.count_step(share.all_lengths, result.masked)
            if tracker:
                if due(settings.log_every):
                    update = {"grad_norm": result.grad_norm, "lr": lr, "skipped_steps": self._skipped}
                    tracker.record_training(self.step, result.metrics | update | speed.report())
                tracker.count_step()
            if len(shards.validation) and due(settings.validation.every):
                metrics = validate(self._engine, shards.validation, most_tokens, ranks)
                if tracker:
                    tracker.record_validation(self.step, metrics)
            if due(settings.checkpoint.every):
                self._save(folder, phase)

    def train(self, folder: RunFolder, tracker: Tracker | None) -> None:
        """Takes the steps that are left. Only rank 0 has a tracker."""
        for phase in self._plan.phases:
            if self.step >= phase.last_step:
                continue
            most_tokens, shards = self._micro_batch_tokens(phase), phase.shards
            passes = phase.steps * phase.batch_size / len(shards.train) * shards.settings["dupe_factor"]
            log.info(
                f"length {shards.seq_len}: {phase.steps:,} steps of {phase.batch_size:,} rows, which is {passes:,.2f} "
                f"passes over the text; micro_batch_tokens={most_tokens}"
            )
            if phase.batch_size > len(shards.train):
                log.warning("a batch is larger than all %d rows of the data: lower batch_size", len(shards.train))
            if not len(shards.validation):
                log.warning("%s has no validation rows, so this run is not validated", shards.folder)
            try:
                self._train(phase, most_tokens, folder.checkpoints, tracker)
            except torch.OutOfMemoryError:
                raise UserError(
                    f"out of GPU memory at step {self.step}. Set micro_batch_tokens below {most_tokens}, which leaves "
                    "the batch as it is; the same out then resumes."
                ) from None
