"""Settings and data, checked against each other and turned into what a run will do. Nothing here writes."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.model import huggingface
from bertforge.model.config import BertConfig
from bertforge.preprocessing.draws import draw
from bertforge.preprocessing.shards import ShardSet, open_shard_sets
from bertforge.preprocessing.tokenizer import Tokenizer, load_tokenizer
from bertforge.train.order import rows_at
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

    @property
    def last_step(self) -> int:
        return self.steps_before + self.steps

    def rows_of(self, step: int) -> np.ndarray:
        """The step's batch, as numbers of training rows."""
        place = (step - self.steps_before - 1) * self.batch_size
        return rows_at(len(self.shards.train), int(draw(self.seed, self.steps_before)[0]), place, self.batch_size)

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
    init: ModelSource | None

    @property
    def last_step(self) -> int:
        return self.phases[-1].last_step

    @property
    def has_pairs(self) -> bool:
        return any(phase.shards.settings["pairs"] != "none" for phase in self.phases)

    def identity(self) -> dict[str, Any]:
        """What makes this the same job as another, under the user's names for it. The rest may change on a resume."""
        settings = self.settings
        identity = {"data": " ".join(phase.shards.fingerprint for phase in self.phases), "init": settings.init}
        identity |= {f"model.{name}": getattr(self.config, name) for name in (*_SIZES, "dropout")}
        identity |= {f"optimizer.{name}": value for name, value in dataclasses.asdict(settings.optimizer).items()}
        for name in ("steps", "batch_size", "warmup", "decay_power", "clip_norm", "seed"):
            identity[name] = getattr(settings, name)
        for phase in self.phases[1:]:
            identity |= {f"phase2.{name}": getattr(phase, name) for name in ("steps", "batch_size", "lr", "warmup")}
        return identity


def _phases(settings: PretrainSettings) -> list[Phase]:
    first, *others = open_shard_sets(settings.data)
    if len(others) > 1:
        raise UserError(f"data={settings.data} holds {len(others) + 1} lengths, and a run takes one or two. Name one.")
    second, shared = settings.phase2, (settings.decay_power, settings.seed)
    phases = [Phase(first, 0, settings.steps, settings.batch_size, settings.optimizer.lr, settings.warmup, *shared)]
    if others and second.steps:
        lr = settings.optimizer.lr * second.lr_share if second.lr is None else second.lr
        phases.append(Phase(others[0], settings.steps, second.steps, second.batch_size, lr, second.warmup, *shared))
    return phases


def _config(settings: PretrainSettings, init: ModelSource | None, tokenizer: Tokenizer) -> BertConfig:
    sizes = {name: value for name in _SIZES if (value := getattr(settings.model, name)) is not None}
    if init:
        config = huggingface.read_config(init)
        for name, value in sizes.items():
            if value != getattr(config, name):
                raise UserError(
                    f"{init} has {name}={getattr(config, name)}, but model.{name} is {value}. "
                    "Leave model= out: the sizes come from init."
                )
    elif missing := [name for name in _SIZES[:4] if name not in sizes]:
        raise UserError(f"model.{missing[0]} has no value. Choose a size, such as model=base.")
    else:
        config = BertConfig(len(tokenizer), **sizes, pad_id=tokenizer.pad)
    if config.hidden % config.heads:
        raise UserError(f"model.hidden={config.hidden} is no multiple of model.heads={config.heads}. Change either.")
    return dataclasses.replace(config, dropout=settings.model.dropout, attention_dropout=settings.model.dropout)


def _check_phase(shards: ShardSet, plan: Plan) -> None:
    owner = plan.settings.init or plan.phases[0].shards.folder / "tokenizer"
    if shards.tokenizer.fingerprint != plan.tokenizer.fingerprint:
        raise UserError(
            f"the shards in {shards.folder} were made with another tokenizer than that of {owner}, so their ids mean "
            f"other words. Run `bertforge preprocess` with tokenizer={owner}."
        )
    if shards.seq_len > plan.config.max_positions:
        remedy = "" if plan.init else f"Set model.max_positions={shards.seq_len}, or "
        raise UserError(
            f"the shards in {shards.folder} have rows of up to {shards.seq_len} tokens, but the model has only "
            f"{plan.config.max_positions} positions. {remedy}{'run' if remedy else 'Run'} `bertforge preprocess` "
            f"with seq_len={plan.config.max_positions}."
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
    init = ModelSource(settings.init, "init") if settings.init else None
    config = _config(settings, init, phases[0].shards.tokenizer)
    plan = Plan(settings, config, load_tokenizer(init) if init else phases[0].shards.tokenizer, phases, init)
    if len(plan.tokenizer) > config.vocab_size:
        raise UserError(f"{init}: its tokenizer has more pieces than its model. Restore the folder from its source.")
    for phase in phases:
        _check_phase(phase.shards, plan)
    return plan
