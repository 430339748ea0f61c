"""Shards and `pretrain`'s settings, checked against each other and turned into a plan. Nothing here writes."""

import dataclasses
import math
from typing import Any

from bertforge.files.errors import UserError
from bertforge.model.config import BertConfig, Head
from bertforge.preprocessing.rows.masks import Masking
from bertforge.preprocessing.shards.format import ShardSet, open_shard_sets
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.train.budget.sizing import fit_to_tokens
from bertforge.train.checkpoint.init import InitCheckpoint
from bertforge.train.commands.by_size import sized_settings
from bertforge.train.objectives.masked_lm import MaskedLmObjective
from bertforge.train.optim.schedule import Schedule
from bertforge.train.plan import SIZES, UNSIZED, Phase, Plan, has_own_length
from bertforge.train.settings import PretrainSettings, ShortRowSettings


def _length(steps: int | None, epochs: float | None, batch_size: int, shards: ShardSet, prefix: str) -> int:
    if steps is not None:
        return steps
    if epochs is None:
        raise UserError(f"{prefix}steps has no value. Set {prefix}steps or {prefix}epochs.")
    return math.ceil(epochs * len(shards.train) / batch_size)


def _budget(settings: PretrainSettings) -> dict[str, float]:
    """Under its key; empty if there is none."""
    if settings.tokens and settings.gpu_hours:
        raise UserError("tokens and gpu_hours each set the run's length. Give one of the two.")
    return {name: value for name in ("tokens", "gpu_hours") if (value := getattr(settings, name))}


def _second_length(settings: PretrainSettings, shards: ShardSet) -> int:
    second = settings.phase2
    if _budget(settings) and not has_own_length(second):
        return UNSIZED if second.share else 0
    return _length(second.steps, second.epochs, second.batch_size, shards, "phase2.")


def _fresh_masking(settings: PretrainSettings, shards: ShardSet) -> Masking | None:
    if not (settings.fresh_masks or settings.masking or settings.mask_rate):
        return None
    return Masking(settings.masking or shards.settings["masking"], settings.mask_rate or shards.settings["mask_rate"])


def _objective(settings: PretrainSettings, shards: ShardSet, short_rows: ShortRowSettings) -> MaskedLmObjective:
    objective = MaskedLmObjective(shards, settings.seed, _fresh_masking(settings, shards), short_rows)
    objective.loss_weights = (1.0, settings.pair_loss_weight)
    return objective


def _phases(settings: PretrainSettings, sets: list[ShardSet]) -> list[Phase]:
    if len(sets) > 2:
        raise UserError(f"data={settings.data} holds {len(sets)} lengths, and a run takes one or two. Name one.")
    (first, *others), second = sets, settings.phase2
    decay = settings.decay_power, settings.decay_share, settings.schedule
    schedule = Schedule(settings.optimizer.lr, settings.warmup, *decay, settings.warmup_steps)
    steps = UNSIZED if _budget(settings) else _length(settings.steps, settings.epochs, settings.batch_size, first, "")
    objective = _objective(settings, first, settings.short_rows)
    phases = [Phase(objective, 0, steps, settings.batch_size, schedule, settings.validation.every)]
    if others and (more := _second_length(settings, others[0])):
        lr = settings.optimizer.lr * second.lr_share if second.lr is None else second.lr
        schedule = Schedule(lr, second.warmup, *decay, second.warmup_steps)
        objective = _objective(settings, others[0], ShortRowSettings())
        phases.append(Phase(objective, steps, more, second.batch_size, schedule, settings.validation.every))
    return phases


def _metadata(settings: PretrainSettings, shards: ShardSet) -> dict[str, Any]:
    metadata: dict[str, Any] = {} if settings.decay_share == 1 else {"decay_share": settings.decay_share}
    if masking := _fresh_masking(settings, shards):
        metadata |= {"fresh_masks": True, "masking": masking.unit, "mask_rate": masking.rate}
    if settings.pair_loss_weight != 1:
        metadata["pair_loss_weight"] = settings.pair_loss_weight
    if settings.model.neighbour_start:
        metadata["model.neighbour_start"] = True
    if settings.short_rows.first:
        metadata |= {f"short_rows.{name}": value for name, value in dataclasses.asdict(settings.short_rows).items()}
    return metadata


def _config(settings: PretrainSettings, init: InitCheckpoint | None, tokenizer: Tokenizer) -> BertConfig:
    sizes = {name: value for name in SIZES if (value := getattr(settings.model, name)) is not None}
    if init:
        for name, value in sizes.items():
            stored = getattr(init.config, name)
            if value != stored and not (name == "max_positions" and value > stored):
                raise UserError(
                    f"{init.source} has {name}={stored}, but model.{name} is {value}. "
                    "Leave it out: the sizes come from init."
                )
        config = dataclasses.replace(
            init.config, **sizes, head=Head(), vocab_size=max(init.config.vocab_size, len(tokenizer))
        )
        config = dataclasses.replace(config, sentence_modules=init.sentence_modules)
    elif missing := [name for name in SIZES[:4] if name not in sizes]:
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


def _check_shards(shards: ShardSet, first: ShardSet, plan: Plan) -> None:
    if shards.tokenizer.fingerprint != plan.tokenizer.fingerprint:
        raise _foreign_tokenizer(shards, first.folder / "tokenizer")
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
    """With `gpu_hours`, its steps are still to be fitted."""
    sets = open_shard_sets(settings.data)
    init = InitCheckpoint.open(settings.init) if settings.init else None
    settings = sized_settings(settings, init.config.hidden if init else settings.model.hidden or 0)
    phases = _phases(settings, sets)
    sets, tokenizer = sets[: len(phases)], sets[0].tokenizer
    if init and init.new_ids(tokenizer) is None:
        raise _foreign_tokenizer(sets[0], settings.init)
    config, has_pairs = _config(settings, init, tokenizer), any(one.settings["pairs"] != "none" for one in sets)
    metadata = _metadata(settings, sets[0]) | _budget(settings)
    if len(phases) == 2 and phases[1].steps == UNSIZED:
        metadata["phase2.share"] = settings.phase2.share
    plan = Plan(
        settings,
        config,
        tokenizer,
        phases,
        init,
        metadata,
        settings.resume_from,
        has_pairs=has_pairs and settings.pair_loss_weight > 0,
        neighbour_start=settings.model.neighbour_start,
    )
    for shards in sets:
        _check_shards(shards, sets[0], plan)
    return fit_to_tokens(plan) if settings.tokens else plan
