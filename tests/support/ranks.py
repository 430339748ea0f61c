"""Runs a function of this file on real ranks, so that many jobs share one start-up.

usage: ranks.py COUNT FUNCTION JSON_ARGUMENTS
"""

import dataclasses
import itertools
import json
import logging
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.config import compose_settings
from bertforge.files.processes import collect_garbage_less_often, run_without_teardown
from bertforge.kernels.attention import torch_op as attention_torch
from bertforge.kernels.dropout.torch_op import DropoutRng
from bertforge.kernels.selection import backend
from bertforge.kernels.selection.candidates import Candidate
from bertforge.kernels.selection.devices import DTYPES
from bertforge.kernels.sequences import Sequences
from bertforge.model.families.bert import Embeddings
from bertforge.model.pretraining import PretrainingModel
from bertforge.train import trainer
from bertforge.train.checkpoint import checkpoints
from bertforge.train.checkpoint.saver import Saver
from bertforge.train.checkpoint.snapshot import Snapshot
from bertforge.train.commands import finetune, pretrain
from bertforge.train.commands.pretrain_plan import make_plan
from bertforge.train.data import loader
from bertforge.train.data.loader import read_batch
from bertforge.train.data.order import RankBatch
from bertforge.train.distributed import deepspeed_config
from bertforge.train.distributed.engine import WEIGHTS, Engine
from bertforge.train.distributed.launch import run_local_ranks
from bertforge.train.distributed.placement import launched_placement
from bertforge.train.distributed.ranks import join_ranks
from bertforge.train.plan import Phase
from bertforge.train.run_folder import RunFolder
from bertforge.train.step import train_step
from bertforge.train.tuning import tuner
from support.commands import execute
from support.forking import Forked


def plan_of(arguments):
    return make_plan(compose_settings("pretrain", parse_arguments(list(map(str, arguments)))))


def allow_fp16():
    """DeepSpeed refuses fp16 on most CPUs for being slow, but PyTorch computes it, so loss scaling can be tested."""
    from deepspeed.accelerator import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True
    deepspeed_config.FIRST_LOSS_SCALE_POWER = 19  # too high for the small test model


def jobs(ranks, command_lines):
    allow_fp16()
    for arguments in command_lines:
        plan = plan_of(arguments)
        pretrain.train(plan, RunFolder(plan.settings.out), ranks)


def finetunes(ranks, command_lines):
    finetune.own_ranks = lambda *_: nullcontext(ranks)
    for arguments in command_lines:
        finetune.run(compose_settings("finetune", parse_arguments(arguments)), [])
        ranks.barrier()


def with_faults(ranks, arguments, folder):
    """The same job sound, and then with each of three faults that leave a run looking normal."""
    micro_batch, embed, attend = loader.collate, Embeddings.forward, attention_torch.attention

    def shifted_labels(*given):
        micro = micro_batch(*given)
        return dataclasses.replace(micro, masked_ids=micro.masked_ids.roll(1))

    def no_positions(self, batch):
        self.positions.data.zero_()
        return embed(self, batch)

    def leaking(qkv, sequences, dropout):
        joined = np.add.reduceat(sequences.lengths, np.arange(0, len(sequences), 4))
        return attend(qkv, Sequences(joined, sequences.device), dropout)

    leaking_set = dataclasses.replace(backend.TORCH, attend=partial(backend.TORCH.attend, attention=leaking))
    for name, fault in {
        "sound": nullcontext(),
        "shifted labels": patch.object(loader, "collate", shifted_labels),
        "zeroed positions": patch.object(Embeddings, "forward", no_positions),
        "leaking attention": patch.object(backend, "TORCH", leaking_set),
    }.items():
        with fault:
            jobs(ranks, [[*arguments, f"out={folder}/{name}"]])


def with_and_without_context(ranks, arguments, folder):
    jobs(ranks, [[*arguments, f"out={folder}/with"]])
    own_values = partial(backend.TORCH.attend, attention=lambda qkv, *_: qkv[:, 2])
    with patch.object(backend, "TORCH", dataclasses.replace(backend.TORCH, attend=own_values)):
        jobs(ranks, [[*arguments, f"out={folder}/without"]])


def dropout_seeds(ranks, arguments, folder):
    """Those of the training steps. The preflight before them has no weight, and is the same on every rank."""
    rngs, new, plan = [], DropoutRng.new, plan_of(arguments)

    def recording_step(*step):
        with patch.object(DropoutRng, "new", lambda rate: rngs.append(new(rate)) or rngs[-1]):
            return train_step(*step)

    trainer.train_step = recording_step
    pretrain.train(plan, RunFolder(plan.settings.out), ranks)
    Path(folder, str(ranks.rank)).write_text(json.dumps([rng.seed for rng in rngs if rng.threshold]))


def with_planted_candidates(ranks, command_lines):
    """Beside the real ones: a wrong GELU that is the fastest, a right one that is slow, and two that fail somewhere."""
    real, expand = tuner.candidates_for, backend.TORCH.expand

    def slow(*arguments):
        time.sleep(0.05 * ranks.rank)  # the slowest rank counts
        return expand(*arguments)

    def greedy(x, weight, bias):
        if ranks.rank == 1:
            raise torch.OutOfMemoryError("out of memory")
        return expand(x, weight, bias)

    def planted(*arguments):
        found = real(*arguments)
        found["expand"] += [
            Candidate("wrong", lambda x, weight, bias: (torch.addmm(bias, x, weight.T), x)),
            Candidate("slow", slow),
            Candidate("greedy", greedy),
            Candidate("broken", lambda *_: 1 / 0),
        ]
        return found

    tuner.candidates_for = planted
    jobs(ranks, command_lines)


def reductions(ranks, arguments, out):
    """The order in which a step's layers finish their backward pass and its gradients start on their way."""
    plan, events, reduce = plan_of(arguments), [], torch.distributed.reduce_scatter_tensor
    engine = _engine(plan, ranks, 1, torch.float32)
    for number, layer in enumerate(engine.model.encoder.layers):
        layer.register_full_backward_pre_hook(lambda *_, number=number: events.append(f"layer {number}"))
    batch = read_batch(plan.phases[0].objective.shards.train, np.arange(8), ranks, 70)
    with patch("torch.distributed.reduce_scatter_tensor", lambda *a, **k: events.append("reduce") or reduce(*a, **k)):
        train_step(engine, plan.phases[0].objective, batch, 1e-3, ranks)
    Path(f"{out}-{ranks.rank}").write_text(json.dumps([len(batch.micro_batches), events]))


def slow_disk(ranks, arguments, plain):
    """The save of step 2 does not begin to write until step 4 is logged, so it fails if training waits for it."""
    write, folder = checkpoints.write_checkpoint, RunFolder(plan_of(arguments).settings.out)

    def late(target, *rest):
        deadline = time.monotonic() + 60
        while target.name == "step-00000002" and folder.metrics.read()[-1]["step"] < 4:
            assert time.monotonic() < deadline, "training waits for the save"
            time.sleep(0.01)
        write(target, *rest)

    with patch.object(checkpoints, "write_checkpoint", late):
        jobs(ranks, [arguments])
    with patch.object(Saver, "save", lambda self, progress, wait, save=Saver.save: save(self, progress, True)):
        jobs(ranks, [plain])


def late_third_batch(ranks, arguments, seconds):
    """The last rank waits so long for its third step's rows."""
    batches = Phase.batches

    def late(*arguments):
        for step, batch in enumerate(batches(*arguments), 1):
            time.sleep(seconds * (ranks.rank == ranks.size - 1 and step == 3))
            yield batch

    Phase.batches = late
    jobs(ranks, [arguments])


def _engine(plan, ranks, stage, dtype):
    torch.manual_seed(0)
    model, settings = PretrainingModel(plan.config), plan.settings
    return Engine(model, ranks, settings.optimizer, stage, dtype, 0, True, settings.deepspeed, plan.first_fp8_layer)


def gather(engine, ranks, kind):
    snapshot = Snapshot(engine, ranks)
    snapshot.take()
    return {name: torch.cat(one.parts) for name, one in snapshot.tensors(kind).items()} if ranks.is_rank_zero else {}


def bf16_gradients(ranks, arguments, out):
    """After one step, the first moment is a tenth of the gradient."""
    plan, gradients = plan_of(arguments), {}
    whole = read_batch(plan.phases[0].objective.shards.train, np.arange(256 * ranks.size), ranks, 10**9)
    (rows,) = whole.micro_batches
    for stage in (1, 2, 3):
        for count in (8, 256):
            engine = _engine(plan, ranks, stage, torch.bfloat16)
            parts = [rows.take(indexes) for indexes in np.array_split(np.arange(len(rows)), count)]
            train_step(engine, plan.phases[0].objective, RankBatch(parts, whole.counts, whole.row_lengths), 0.0, ranks)
            gradients[f"{stage}/{count}"] = gather(engine, ranks, "exp_avg")
    if ranks.is_rank_zero:
        torch.save(gradients, out)


def infinite_gradient(ranks, arguments, out):
    """Step 2 of 3 has an infinite loss on the last rank alone."""
    plan, outcomes = plan_of(arguments), {}
    batch = read_batch(plan.phases[0].objective.shards.train, np.arange(8), ranks, 10**9)
    for stage in (1, 2, 3):
        for dtype in (torch.float32, torch.bfloat16):
            engine, steps = _engine(plan, ranks, stage, dtype), []
            sound = engine.accumulate
            for factor in (1, float("inf") if ranks.rank == ranks.size - 1 else 1, 1):
                engine.accumulate = lambda loss, is_last, factor=factor, sound=sound: sound(loss * factor, is_last)
                norm = train_step(engine, plan.phases[0].objective, batch, 1e-3, ranks).grad_norm
                steps.append([norm, sum(float(one.double().sum()) for one in gather(engine, ranks, WEIGHTS).values())])
            outcomes[f"{stage}/{dtype}"] = steps
    if ranks.is_rank_zero:
        Path(out).write_text(json.dumps(outcomes))


def infinite_gradient_in_fp8(ranks, arguments, out):
    """The second step has an infinite loss on the last rank, and a huge one on the others."""
    plan = plan_of(arguments)
    engine, objective = _engine(plan, ranks, 1, torch.bfloat16), plan.phases[0].objective
    batch, sound = read_batch(objective.shards.train, np.arange(8), ranks, 10**9), engine.accumulate
    train_step(engine, objective, batch, 1e-3, ranks)
    before, factor = engine.counters()["fp8_peaks"], float("inf") if ranks.rank == ranks.size - 1 else 1e6
    engine.accumulate = lambda loss, is_last: sound(loss * factor, is_last)
    norm = train_step(engine, objective, batch, 1e-3, ranks).grad_norm
    if ranks.is_rank_zero:
        outcome = {"norm": norm, "peaks before": before, "peaks after": engine.counters()["fp8_peaks"]}
        Path(out).write_text(json.dumps(outcome))


def with_a_jump(ranks, arguments):
    """In step 3 alone, the input of the last layer's MLP is 20 times as large."""
    steps = itertools.count(1)

    def jumping_step(engine, *rest):
        if next(steps) == 3:
            engine.model.encoder.layers[-1].attention_norm.weight.data *= 20  # until the update rewrites it
        return train_step(engine, *rest)

    trainer.train_step = jumping_step
    logging.basicConfig(force=True)
    jobs(ranks, [arguments])


def with_overrides(ranks, arguments, cases, out):
    """For each case's keys: the change in the weights over three steps, their collectives, and what DeepSpeed read."""
    allow_fp16()
    deepspeed_config.FIRST_LOSS_SCALE_POWER = 8
    outcomes, calls = {}, []

    def recorded(name):
        real = getattr(torch.distributed, name)

        def call(*given, **options):
            tensor = [*given, *options.values()][0]
            calls.append((name, str(tensor.dtype), tensor.numel()))
            return real(*given, **options)

        return call

    for name in ("all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor"):
        setattr(torch.distributed, name, recorded(name))  # before DeepSpeed takes its own references to them
    for case in cases:
        plan = plan_of([*arguments, *case.split()])
        settings, objective = plan.settings, plan.phases[0].objective
        engine = _engine(plan, ranks, settings.zero, DTYPES[settings.precision])
        before = {name: weight.clone() for name, weight in gather(engine, ranks, WEIGHTS).items()}
        calls.clear()
        for rows in np.arange(24).reshape(3, 8):
            train_step(engine, objective, read_batch(objective.shards.train, rows, ranks, 70), 1e-3, ranks)
        outcomes[case] = {"calls": calls.copy(), "config": engine._zero._config.zero_config.model_dump(mode="json")}
        after, moments = gather(engine, ranks, WEIGHTS), gather(engine, ranks, "exp_avg")
        if ranks.is_rank_zero:
            outcomes[case]["change"] = torch.cat([after[name] - before[name] for name in before])
            outcomes[case]["moment"] = torch.cat(list(moments.values()))
    if ranks.is_rank_zero:
        torch.save(outcomes, out)


def timeouts(ranks, arguments, out):
    """Of every group that the engines have made. Gloo's own default is the same as ours, so this takes another."""
    ranks.timeout = timedelta(seconds=777)
    for stage in (1, 2, 3):
        _engine(plan_of(arguments), ranks, stage, torch.float32)
    groups = set(torch.distributed.distributed_c10d._world.pg_map) - {torch.distributed.group.WORLD}
    seconds = [group._get_backend(ranks.device).options._timeout.total_seconds() for group in groups]
    Path(f"{out}-{ranks.rank}").write_text(json.dumps(seconds))


def on_ranks(count, function, *arguments, **variables):
    command = [sys.executable, __file__, count, function.__name__, json.dumps(arguments, default=str)]
    return execute(command, start=Forked, **variables)


def main():
    count, name, arguments = sys.argv[1:]
    if placement := launched_placement():
        with join_ranks(placement, "cpu") as ranks:
            collect_garbage_less_often()
            globals()[name](ranks, *json.loads(arguments))
    else:
        run_local_ranks([sys.executable, __file__, *sys.argv[1:]], int(count))
    return 0


if __name__ == "__main__":
    run_without_teardown(main)
