"""What a run will do, once its settings and data have been checked against each other."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.keys import differences
from bertforge.kernels.fp8.operands import WIDTH_MULTIPLE
from bertforge.model import huggingface
from bertforge.model.config import ModelConfig
from bertforge.model.families.catalogue import family_keys, with_keys
from bertforge.model.families.tensor_table import HfTensor
from bertforge.model.generator_weights import joined_weights
from bertforge.model.hf_names import hf_tensors
from bertforge.model.neighbour_start import neighbour_starts
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.preprocessing.tokenizer.loading import load_tokenizer
from bertforge.train.checkpoint import checkpoints, model_files
from bertforge.train.checkpoint.init import InitCheckpoint
from bertforge.train.data.order import RankBatch
from bertforge.train.data.streaming import streamed_batches
from bertforge.train.distributed.deepspeed_config import check_overrides
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.monitor.wandb_settings import check_wandb
from bertforge.train.objectives.masked_lm import MaskedLmObjective
from bertforge.train.objectives.objective import Objective
from bertforge.train.optim.schedule import Schedule
from bertforge.train.settings import PretrainSettings, SecondPhaseSettings, TrainSettings

log = logging.getLogger(__name__)

SIZES = ("layers", "hidden", "heads", "intermediate", "max_positions")
PREFIXES = ("", "phase2.")  # of each phase's keys
UNSIZED = 10**12  # the steps of a phase that is still to be fitted to a budget
# A branch has the same tensors as its run.
_OF_THE_GENERATOR = ("objective.generator_hidden", "objective.generator_layers", "objective.sharing")


def has_own_length(second: SecondPhaseSettings) -> bool:
    """Otherwise phase 2 takes its share of the run."""
    return second.steps is not None or second.epochs is not None


def _shape_of(config: ModelConfig) -> dict[str, Any]:
    shape = {f"model.{name}": getattr(config, name) for name in SIZES} | family_keys(config)
    shape.pop("model.global_theta", None)  # a later stage may raise it
    return shape | {"its head": config.head.kind}


@dataclass(frozen=True)
class Phase:
    """Steps count from 1, and keep counting across phases."""

    objective: Objective
    steps_before: int
    steps: int
    batch_size: int
    schedule: Schedule
    validate_every: int

    @property
    def last_step(self) -> int:
        return self.steps_before + self.steps

    def describe(self) -> str:
        steps = f"{self.steps:,} steps of {self.batch_size:,} rows at lr {self.schedule.lr:g}"
        return f"length {self.objective.seq_len}: {steps}, {self.objective.describe(self.steps * self.batch_size)}"

    def lr_at(self, step: int) -> float:
        return self.schedule.lr_at(step - self.steps_before, self.steps)

    def is_due(self, step: int, every: int) -> bool:
        return step == self.last_step or (every > 0 and step % every == 0)

    def batches(self, step: int, place: int, ranks: Ranks, max_tokens: int) -> Iterator[RankBatch]:
        """Of the steps after `step`, by which `place` rows were taken. Each is read while the one before computes."""
        objective = self.objective
        if isinstance(objective, MaskedLmObjective) and (splits := objective.shards.remote_splits):
            places = range(place, place + (self.last_step - step) * self.batch_size, self.batch_size)

            def read_fetched(at: int, lengths: np.ndarray) -> RankBatch:
                progress = (step + places.index(at) - self.steps_before) / self.steps
                return objective.read_batch(at, self.batch_size, progress, ranks, max_tokens, lengths)

            yield from streamed_batches(splits[0], splits[1], objective.rows_from, read_fetched, places, ranks)
            return
        read = objective.read_batch
        with ThreadPoolExecutor(1) as reader:
            pending = None
            for done in range(step, self.last_step):
                progress = (done - self.steps_before) / self.steps
                ready, pending = pending, reader.submit(read, place, self.batch_size, progress, ranks, max_tokens)
                place += self.batch_size
                if ready:
                    yield ready.result()
            if pending:
                yield pending.result()


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    config: ModelConfig
    tokenizer: Tokenizer
    phases: list[Phase]
    init: InitCheckpoint | None
    metadata: dict[str, Any]  # more settings that a resume may not change
    resume_from: str | None = None
    frozen: tuple[str, ...] = ()  # the parameters whose names start so are not trained
    has_pairs: bool = True
    neighbour_start: bool = False
    output_bias: float = 0.0  # where a new output layer's starts
    exports_best: bool = False
    short_theta: float | None = None  # the global layers' rotary base in phase 1, where it is not the config's

    def __post_init__(self) -> None:
        if len(betas := self.settings.optimizer.betas) != 2:
            raise UserError(f"optimizer.betas={betas} must be two numbers, such as [0.9,0.999].")
        if self.settings.optimizer.name == "stableadamw" and (decay := self.settings.optimizer.weight_decay) > 1e-3:
            raise UserError(
                f"optimizer.weight_decay={decay:g} would take {decay:.1%} off the weights in every step: stableadamw "
                "does not multiply it by the learning rate, as AdamW does. Use about 1e-5, and at most 1e-3."
            )
        for prefix, phase in zip(PREFIXES, self.phases, strict=False):
            if (warmup_steps := phase.schedule.steps_of_warmup(phase.steps)) > phase.steps:
                raise UserError(
                    f"{prefix}warmup_steps={warmup_steps} is more than the {phase.steps:,} steps that there are, so "
                    "the learning rate would never reach its peak. Lower it, or train for longer."
                )
        if self.settings.precision == "fp8":
            self._check_fp8()
        check_overrides(self.settings)
        check_wandb(self.settings.wandb)

    def _check_fp8(self) -> None:
        if "encoder." in self.frozen:
            raise UserError("precision=fp8 is for layers that train, and freeze=true trains none. Use precision=bf16.")
        if (self.first_fp8_layer or 0) >= self.config.layers:
            raise UserError(
                f"bf16_layers={self.first_fp8_layer} leaves none of the model's {self.config.layers} layers in FP8. "
                "Lower it, or use precision=bf16."
            )
        for name in ("hidden", "intermediate"):
            if (width := getattr(self.config, name)) % WIDTH_MULTIPLE:
                raise UserError(
                    f"precision=fp8 needs widths that are multiples of {WIDTH_MULTIPLE}, and model.{name} is {width}. "
                    f"{'Use' if self.init else 'Change it, or use'} precision=bf16."
                )

    @property
    def last_step(self) -> int:
        return self.phases[-1].last_step

    @property
    def first_fp8_layer(self) -> int | None:
        """None if none is in FP8. A trained model's first layers suffer most from the rounding: see docs/results.md."""
        if self.settings.precision != "fp8":
            return None
        usual = self.config.layers // 3 if self.init else 0
        return usual if self.settings.bf16_layers is None else self.settings.bf16_layers

    @property
    def is_sized(self) -> bool:
        return all(phase.steps != UNSIZED for phase in self.phases)

    @property
    def before_decay(self) -> int | None:
        """In a run that decays only once, the last step before that. Its checkpoint is kept, to branch from."""
        if not isinstance(self.settings, PretrainSettings) or self.settings.decay_in != "last_phase":
            return None
        last = self.phases[-1]
        return last.steps_before + last.schedule.steps_before_decay(last.steps) or None

    def describe_stages(self) -> list[str]:
        """What differs between the layers or changes during the run, besides the phases' rows and rates."""
        lines = []
        if self.first_fp8_layer:
            lines.append(f"the first {self.first_fp8_layer} of {self.config.layers} layers stay in bf16 (bf16_layers)")
        if theta := family_keys(self.config).get("model.global_theta"):
            first = f"{self.short_theta:,.0f} in phase 1, and then " if self.short_theta else ""
            lines.append(f"the global layers' RoPE theta is {first}{theta:,.0f}")
        if self.before_decay:
            kept = f"step {self.before_decay:,} is kept as checkpoints/{checkpoints.BEFORE_DECAY}"
            lines.append(f"the rate decays over the last {self.last_step - self.before_decay:,} steps, and {kept}")
        return lines

    def config_at(self, step: int) -> ModelConfig:
        """The model as that step trains and saves it."""
        return with_keys(self.config, global_theta=self.short_theta if step <= self.phases[0].last_step else None)

    def check_theta(self, checkpoint: Path) -> None:
        """A branch may raise the rotary base, as phase 2 does. To lower it would undo the training on long rows."""
        state = checkpoints.read_state(checkpoint)
        stored = huggingface.read_config(ModelSource(str(checkpoint), "resume_from"))
        configs = stored, self.config_at(state["step"] + 1)
        trained, wanted = (family_keys(config).get("model.global_theta", 0) for config in configs)
        if wanted >= trained:
            return
        remedy = f"Set model.global_theta={trained:g} model.short_theta=null"
        if self.short_theta and "phase2.steps" in state["job"] and state["step"] > state["job"]["steps"]:
            remedy = f"It is in phase 2: keep steps={state['job']['steps']}, and set phase2.steps"
        raise UserError(
            f"{checkpoint} was trained with a global RoPE theta of {trained:,.0f}, and this branch would go on with "
            f"{wanted:,.0f}. {remedy}."
        )

    def has_short_rows(self, step: int) -> bool:
        if not isinstance(self.settings, PretrainSettings) or self.settings.short_rows.first is None:
            return False
        return step - 1 < self.settings.short_rows.until * self.phases[0].steps

    def with_steps(self, steps: Sequence[int]) -> "Plan":
        """`steps` has an entry for each phase."""
        phases = [
            dataclasses.replace(phase, steps_before=sum(steps[:number]), steps=steps[number])
            for number, phase in enumerate(self.phases)
        ]
        return dataclasses.replace(self, phases=phases)

    def frozen_tensors(self) -> list[HfTensor]:
        return [tensor for tensor in hf_tensors(self.config) if tensor.parameter.startswith(self.frozen)]

    def identity(self) -> dict[str, Any]:
        """What makes this the same job as another, under the user's names for it. The rest may change on a resume."""
        settings, first = self.settings, self.phases[0]
        identity: dict[str, Any] = {"data": " ".join(phase.objective.fingerprint for phase in self.phases)}
        identity |= {"init": self.init and self.init.source.name, "resume_from": self.resume_from}
        identity |= {"decay_power": first.schedule.decay_power, "clip_norm": settings.clip_norm, "seed": settings.seed}
        identity |= {f"model.{name}": getattr(self.config, name) for name in (*SIZES, "dropout")}
        identity |= {f"optimizer.{name}": value for name, value in dataclasses.asdict(settings.optimizer).items()}
        if settings.optimizer.name != "muon":
            del identity["optimizer.muon_scale"]
        identity |= {"steps": first.steps, "batch_size": first.batch_size, **first.schedule.identity()}
        if first.schedule.kind:
            identity["schedule"] = first.schedule.kind
        for second in self.phases[1:]:
            identity |= {"phase2.steps": second.steps, "phase2.batch_size": second.batch_size}
            identity |= {"phase2.lr": second.schedule.lr, **second.schedule.identity("phase2.")}
        for prefix, phase in zip(PREFIXES, self.phases, strict=False):
            if phase.steps == UNSIZED:
                identity[f"{prefix}steps"] = None
        return identity | self.metadata

    def starting_weights(self, checkpoint: Path | None) -> dict[str, Tensor]:
        """By Hugging Face's names. What is missing here starts from random values."""
        if checkpoint:
            return model_files.read_weights(checkpoint, self.config)
        if not self.init:
            return joined_weights(self.config, *neighbour_starts(self.config)) if self.neighbour_start else {}
        weights = self.init.weights(self.config, self.tokenizer)
        tensors = hf_tensors(self.config)
        if missing := [one.name for one in tensors if one.is_pretrained and one.name not in weights]:
            log.warning("%s lacks these tensors, which start afresh: %s", self.init.source, ", ".join(missing))
        if self.output_bias:
            weights.setdefault(tensors[-1].name, torch.full((self.config.head.outputs,), self.output_bias))
        return weights

    def branch_point(self) -> Path | None:
        """The checkpoint that `resume_from` names. Looked at only until the branch has one of its own."""
        if not self.resume_from:
            return None
        checkpoint = checkpoints.find_checkpoint(self.resume_from, "resume_from")
        source = ModelSource(str(checkpoint), "resume_from")
        if difference := differences(_shape_of(huggingface.read_config(source)), _shape_of(self.config)):
            remedy = "Give the same model= or init=, and objective, as that run had."
            raise UserError(f"{source} is another model: {difference}. {remedy}")
        if load_tokenizer(source).fingerprint != self.tokenizer.fingerprint:
            raise UserError(f"{source} has another tokenizer than these shards. Use shards made with it.")
        state = checkpoints.read_state(checkpoint)
        generators = ({name: job.get(name) for name in _OF_THE_GENERATOR} for job in (state["job"], self.metadata))
        if difference := differences(*generators):
            raise UserError(f"{source} has another generator: {difference}. Keep those values.")
        if (state["job"]["optimizer.name"] == "muon") != (self.settings.optimizer.name == "muon"):
            raise UserError(
                f"{source} holds the state of another optimizer. Keep that one, or start afresh with init=."
            )
        if state["step"] >= self.last_step:
            raise UserError(f"{source} is at step {state['step']}, and this run ends at {self.last_step}. Raise steps.")
        if self.is_sized:  # or it is not yet known which phase the branch begins in
            self.check_theta(checkpoint)
        return checkpoint
