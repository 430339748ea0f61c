"""`make ablation`: the paper's argument in small. Five ways to pretrain on the same tokens, each tuned on three tasks.

All take `recipe=fast`'s start, rows, schedule and optimizer, in one plain loop, so that the product needs no one-way
attention.
"""

import copy
import dataclasses
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.one_way import BOTH_WAYS, LEFT_TO_RIGHT, RIGHT_TO_LEFT, Joined, kernels_for, next_tokens
from benchmarks.plot import bar_chart
from benchmarks.study import DEVICE, SEEDS, Study, against, markdown, mean_and_spread, parser_for, plan_of
from bertforge.model.encoder import Encoder
from bertforge.model.growing import position_waves
from bertforge.model.heads import task_loss
from bertforge.model.huggingface import set_weights
from bertforge.model.pretraining import BertForPretraining, loss_sums
from bertforge.preprocessing.tokenizer import Tokenizer
from bertforge.tasks import catalogue
from bertforge.tasks.rows import logits_of
from bertforge.tasks.settings import TaskSettings
from bertforge.train.loader import to_micro_batch
from bertforge.train.muon import orthogonalized
from bertforge.train.plan import Plan
from bertforge.train.ranks import Ranks

# name: (pairs, the direction of each of its encoders)
_MODELS = {
    "BERT": ("nsp", [BOTH_WAYS]),
    "no next-sentence prediction": ("none", [BOTH_WAYS]),
    "left to right": ("none", [LEFT_TO_RIGHT]),
    "left to right and right to left, joined": ("none", [LEFT_TO_RIGHT, RIGHT_TO_LEFT]),
    "no pretraining": ("", [BOTH_WAYS]),
}
# name: (task, folder, score, batch size, every nth dev example)
_TASKS = {
    "CoNLL-2003 F1": ("ner", "conll2003", "f1", 32, 2),
    "SQuAD 1.1 F1": ("squad", "squad-v1.1", "f1", 8, 20),
    "SST-2 accuracy": ("sst2", "glue", "accuracy", 32, 1),
}
_TASK_RATE = 1e-3


def _train(model: torch.nn.Module, rates: list[float], loss_at: Callable[[int], Tensor], muon_scale: float = 0) -> None:
    matrices = [p for name, p in model.named_parameters() if muon_scale and ".layers." in name and p.ndim == 2]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    optimizer = torch.optim.AdamW(others, betas=(0.9, 0.98), eps=1e-6, weight_decay=0, fused=True)
    momenta = [torch.zeros_like(matrix) for matrix in matrices]
    for step, rate in enumerate(rates):
        loss_at(step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        for matrix, momentum in zip(matrices, momenta, strict=True):
            assert matrix.grad is not None
            update = orthogonalized(matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95))
            matrix.data.sub_(update, alpha=muon_scale * rate * 0.2 * max(matrix.shape) ** 0.5)
        model.zero_grad()


def _pretrained(plan: Plan, direction: int, steps: int, path: Path) -> Encoder:
    torch.manual_seed(direction % 3)
    model, phase = BertForPretraining(plan.config, kernels_for(direction)).to(DEVICE), plan.phases[0]
    set_weights(model, position_waves(plan.config) if plan.position_waves else {})

    def loss_at(step: int) -> Tensor:
        place = step * phase.batch_size
        share = phase.objective.read_share(place, phase.batch_size, step / steps, Ranks(0, 1, 1, DEVICE), 1 << 30)
        micro = to_micro_batch(share.parts[0], DEVICE)
        places, targets = micro.masked, micro.masked_ids
        if direction:
            micro.batch.ids[places] = targets  # a language model sees the text as it is, and predicts all of it
            places, targets = next_tokens(micro.batch, direction)
        losses, _ = loss_sums(model.kernels, model(micro.batch, places), targets, micro.pair_labels)
        return losses[0] / len(places) + losses[1] / max(share.counts[1], 1)

    if steps and path.exists():
        model.load_state_dict(torch.load(path, weights_only=True))
    elif steps:
        rates = [dataclasses.replace(phase, steps=steps).lr_at(step + 1) for step in range(steps)]
        _train(model, rates, loss_at, plan.settings.optimizer.muon_scale)
        torch.save(model.state_dict(), path)
    return model.encoder


def _task_scores(study: Study, title: str, encoders: list[Encoder], tokenizer: Tokenizer) -> list[float]:
    name, folder, score, batch_size, nth = _TASKS[title]
    task, steps = catalogue.make_task(name, TaskSettings()), study.options.task_steps
    files = (catalogue.split_file(study.options.data / "tasks" / folder, name, (split,)) for split in ("train", "dev"))
    train, dev = (task.read(path, labelled=True) for path in files)
    head, dev = dataclasses.replace(task.new_head(train), max_len=128), dev.part(range(0, len(dev), nth))
    rows, dev_rows = (task.encode(data, head, tokenizer) for data in (train, dev))
    # In so few steps, windows without the answer would teach little but to point at [CLS].
    usable = np.flatnonzero(rows.targets_of(np.arange(len(rows)))[:, 0]) if name == "squad" else np.arange(len(rows))

    def tuned_score(seed: int) -> float:
        torch.manual_seed(seed)
        model = Joined(copy.deepcopy(encoders), encoders[0].embeddings.config.hidden, head).to(DEVICE)
        order = np.resize(np.random.default_rng(seed).permutation(usable), (steps, batch_size))

        def loss_at(step: int) -> Tensor:
            batch, targets = rows.batch(order[step], DEVICE), torch.from_numpy(rows.targets_of(order[step])).to(DEVICE)
            return task_loss(head, model(batch), batch, targets)[0] / batch_size

        _train(
            model,
            [_TASK_RATE * min(10 * (step + 1) / steps, (1 - step / steps) / 0.9) for step in range(steps)],
            loss_at,
        )
        return task.score(dev, task.decode(dev, dev_rows, logits_of(model.eval(), dev_rows), head), head)[score]

    return list(map(tuned_score, SEEDS))


def main() -> None:
    parser = parser_for(__doc__, steps=800, batch_size=8)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--task-steps", type=int, default=200)
    study = Study("ablation", options := parser.parse_args())
    results: dict[str, dict[str, list[float]]] = {}
    for number, (name, (pairs, directions)) in enumerate(_MODELS.items()):
        job = [f"model={options.model}", "recipe=fast", f"batch_size={options.batch_size}"]
        plan = plan_of(f"data={study.shards(pairs or 'none')}", *job)
        steps = options.steps // len(directions) * bool(pairs)  # two encoders share the budget
        encoders = [_pretrained(plan, way, steps, study.folder / f"{number}_{way}.pt") for way in directions]
        results[name] = {
            title: study.remembered(
                f"{number}-{task[0]}", partial(_task_scores, study, title, encoders, plan.tokenizer)
            )
            for title, task in _TASKS.items()
        }

    def cell(name: str, title: str) -> str:
        scores = results[name][title]
        return mean_and_spread(scores) + f" ({against(scores, results['BERT'][title])})" * (name != "BERT")

    panels = {title: {name: statistics.fmean(own[title]) for name, own in results.items()} for title in _TASKS}
    table = markdown(["pretraining", *_TASKS], [[name, *(cell(name, title) for title in _TASKS)] for name in results])
    study.publish(table, bar_chart("Scores after fine-tuning, mean of three seeds", panels, highlighted="BERT"))


if __name__ == "__main__":
    main()
