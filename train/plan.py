"""Settings and data, checked against each other and turned into what a run will do. Nothing here writes."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.keys import differences
from bertforge.model import huggingface
from bertforge.model.config import BertConfig
from bertforge.preprocessing.draws import draw
from bertforge.preprocessing.masks import Masking
from bertforge.preprocessing.shards import ShardSet, open_shard_sets
from bertforge.preprocessing.tokenizer import Tokenizer, load_tokenizer
from bertforge.train import checkpoints
from bertforge.train.fresh_masks import with_fresh_masks
from bertforge.train.loader import Edit
from bertforge.train.order import rows_at
from bertforge.train.origin import Origin
from bertforge.train.settings import PretrainSettings

_SIZES = ("layers", "hidden", "heads", "intermediate", "max_positions")


@dataclass(frozen=True)
class Phase:
    """Steps count from 1, and keep counting across phases."""

    shards: ShardSet
    steps_before: int
    steps: int
    batch_size: int
    lr: float
    warmup: float
    decay_power: float
    seed: int
    masking: Masking | None  # None keeps the shards' own masks

    @property
    def last_step(self) -> int:
        return self.steps_before + self.steps

    def rows_from(self, place: int) -> np.ndarray:
        """The batch that follows `place` rows taken, as numbers of training rows."""
        return rows_at(len(self.shards.train), int(draw(self.seed, self.shards.seq_len)[0]), place, self.batch_size)

    def edit_at(self, place: int) -> Edit | None:
        if not (masking := self.masking):
            return None
        seed, tokenizer = draw(self.seed, self.shards.seq_len), self.shards.tokenizer
        return lambda rows, places: with_fresh_masks(rows, draw(seed, place + places), masking, tokenizer)

    def describe(self) -> str:
        epochs = self.steps * self.batch_size / len(self.shards.train)
        return (
            f"length {self.shards.seq_len}: {self.steps:,} steps of {self.batch_size:,} rows at lr {self.lr:g}, about "
            f"{epochs * self.shards.train.tokens:,.0f} tokens, {epochs * self.shards.settings['dupe_factor']:,.2f} "
            "passes over the original text"
        )

    def warnings(self) -> Iterator[str]:
        if self.batch_size > len(self.shards.train):
            yield f"a batch is over all {len(self.shards.train):,} rows of {self.shards.folder}: lower batch_size"
        if not len(self.shards.validation):
            yield f"{self.shards.folder} has no validation rows, so this run is not validated"

    def lr_at(self, step: int) -> float:
        """As in Google's and NVIDIA's code, the decay counts from the phase's start and not from the warm-up's end."""
        own_step, warmup_steps = step - self.steps_before, math.ceil(round(self.warmup * self.steps, 6))
        if own_step <= warmup_steps:
            return self.lr * own_step / warmup_steps
        return self.lr * (1 - (own_step - 1) / self.steps) ** self.decay_power


@dataclass(frozen=True)
class Plan:
    settings: PretrainSettings
    config: BertConfig
    tokenizer: Tokenizer
    phases: list[Phase]
    init: Origin | None

    @property
    def last_step(self) -> int:
        return self.phases[-1].last_step

    @property
    def has_pairs(self) -> bool:
        return any(phase.shards.settings["pairs"] != "none" for phase in self.phases)

    def identity(self) -> dict[str, Any]:
        """What makes this the same job as another, under the user's names for it. The rest may change on a resume."""
        settings = self.settings
        identity: dict[str, Any] = {"data": " ".join(phase.shards.fingerprint for phase in self.phases)}
        for name in ("init", "resume_from", "decay_power", "clip_norm", "seed"):
            identity[name] = getattr(settings, name)
        identity |= {f"model.{name}": getattr(self.config, name) for name in (*_SIZES, "dropout")}
        identity |= {f"optimizer.{name}": value for name, value in dataclasses.asdict(settings.optimizer).items()}
        identity |= {name: getattr(self.phases[0], name) for name in ("steps", "batch_size", "warmup")}
        if masking := self.phases[0].masking:
            identity |= {"fresh_masks": True, "masking": masking.unit, "mask_rate": masking.rate}
        for phase in self.phases[1:]:
            identity |= {f"phase2.{name}": getattr(phase, name) for name in ("steps", "batch_size", "lr", "warmup")}
        return identity

    def branch_point(self) -> Path | None:
        """The checkpoint that `resume_from` names. Looked at only until the branch has one of its own."""
        if not self.settings.resume_from:
            return None
        checkpoint = checkpoints.find_checkpoint(self.settings.resume_from, "resume_from")
        source = ModelSource(str(checkpoint), "resume_from")
        stored, wanted = (
            {f"model.{name}": getattr(one, name) for name in _SIZES}
            for one in (huggingface.read_config(source), self.config)
        )
        if difference := differences(stored, wanted):
            raise UserError(f"{source} is another model: {difference}. Give the same model= or init= as that run had.")
        if load_tokenizer(source).fingerprint != self.tokenizer.fingerprint:
            raise UserError(f"{source} has another tokenizer than data={self.settings.data}. Use shards made with it.")
        if (step := checkpoints.read_state(checkpoint)["step"]) >= self.last_step:
            raise UserError(f"{source} is at step {step}, and this run ends at {self.last_step}. Raise steps.")
        return checkpoint


def _length(steps: int | None, epochs: float | None, batch_size: int, shards: ShardSet, prefix: str) -> int:
    if steps is not None:
        return steps
    if epochs is None:
        raise UserError(f"{prefix}steps has no value. Set {prefix}steps or {prefix}epochs.")
    return math.ceil(epochs * len(shards.train) / batch_size)


def _phases(settings: PretrainSettings) -> list[Phase]:
    first, *others = open_shard_sets(settings.data)
    if len(others) > 1:
        raise UserError(f"data={settings.data} holds {len(others) + 1} lengths, and a run takes one or two. Name one.")
    masking = None
    if settings.fresh_masks or settings.masking or settings.mask_rate:
        masking = Masking(
            settings.masking or first.settings["masking"], settings.mask_rate or first.settings["mask_rate"]
        )
    second, shared = settings.phase2, (settings.decay_power, settings.seed, masking)
    steps = _length(settings.steps, settings.epochs, settings.batch_size, first, "")
    phases = [Phase(first, 0, steps, settings.batch_size, settings.optimizer.lr, settings.warmup, *shared)]
    if others and (more := _length(second.steps, second.epochs, second.batch_size, others[0], "phase2.")):
        lr = settings.optimizer.lr * second.lr_share if second.lr is None else second.lr
        phases.append(Phase(others[0], steps, more, second.batch_size, lr, second.warmup, *shared))
    return phases


def _config(settings: PretrainSettings, init: Origin | None, tokenizer: Tokenizer) -> BertConfig:
    sizes = {name: value for name in _SIZES if (value := getattr(settings.model, name)) is not None}
    if init:
        for name, value in sizes.items():
            stored = getattr(init.config, name)
            if value != stored and not (name == "max_positions" and value > stored):
                raise UserError(
                    f"{init.source} has {name}={stored}, but model.{name} is {value}. "
                    "Leave it out: the sizes come from init."
                )
        config = dataclasses.replace(init.config, **sizes, vocab_size=max(init.config.vocab_size, len(tokenizer)))
    elif missing := [name for name in _SIZES[:4] if name not in sizes]:
        raise UserError(f"model.{missing[0]} has no value. Choose a size, such as model=base.")
    else:
        config = BertConfig(len(tokenizer), **sizes, pad_id=tokenizer.pad)
    if config.hidden % config.heads:
        raise UserError(f"model.hidden={config.hidden} is no multiple of model.heads={config.heads}. Change either.")
    return dataclasses.replace(config, dropout=settings.model.dropout, attention_dropout=settings.model.dropout)


def _foreign_tokenizer(shards: ShardSet, owner: object) -> UserError:
    return UserError(
        f"the shards in {shards.folder} were made with another tokenizer than that of {owner}, so their ids mean "
        f"other words. Run `bertforge preprocess` with tokenizer={owner}."
    )


def _check_phase(shards: ShardSet, plan: Plan) -> None:
    if shards.tokenizer.fingerprint != plan.tokenizer.fingerprint:
        raise _foreign_tokenizer(shards, plan.phases[0].shards.folder / "tokenizer")
    if shards.seq_len > plan.config.max_positions:
        raise UserError(
            f"the shards in {shards.folder} have rows of up to {shards.seq_len} tokens, but the model has only "
            f"{plan.config.max_positions} positions. Set model.max_positions={shards.seq_len}, or run "
            f"`bertforge preprocess` with seq_len={plan.config.max_positions}."
        )
    if shards.seq_len > (plan.settings.micro_batch_tokens or math.inf):
        raise UserError(
            f"micro_batch_tokens={plan.settings.micro_batch_tokens} is less than one row of {shards.folder}. "
            f"Use {shards.seq_len} or more."
        )
    shards.train.check_files()
    shards.validation.check_files()


def make_plan(settings: PretrainSettings) -> Plan:
    if len(settings.optimizer.betas) != 2:
        raise UserError(f"optimizer.betas={settings.optimizer.betas} must be two numbers, such as [0.9,0.999].")
    phases = _phases(settings)
    tokenizer, init = phases[0].shards.tokenizer, Origin.open(settings.init) if settings.init else None
    if init and init.new_ids(tokenizer) is None:
        raise _foreign_tokenizer(phases[0].shards, settings.init)
    plan = Plan(settings, _config(settings, init, tokenizer), tokenizer, phases, init)
    for phase in phases:
        _check_phase(phase.shards, plan)
    return plan
