"""`make convergence`: `pretrain` beside a plain `transformers` loop, from the same weights on the same rows."""

import shutil
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.commands import metrics
from benchmarks.plans import plan_of
from benchmarks.rows import Rows, peer_model
from benchmarks.study import DEVICE, SEEDS, Study, markdown, mean_and_spread, parser_for, standard_error
from bertforge.model.neighbour_start import neighbour_start
from bertforge.preprocessing.shards.format import ShardSet, Split
from bertforge.train.monitor.charts import Line, line_chart
from bertforge.train.monitor.page import COLOURS
from bertforge.train.objectives.masked_lm import MaskedLmObjective

_VALIDATIONS = 5


@torch.no_grad()
def _peer_loss(model: torch.nn.Module, split: Split) -> float:
    model.eval()
    total = count = 0.0
    for chosen in np.array_split(np.arange(len(split)), -(-len(split) // 16)):
        rows = Rows.from_arrow(split.take(chosen))
        inputs = rows.padded(DEVICE)
        states = model.bert(inputs["input_ids"], inputs["attention_mask"], inputs["token_type_ids"])[0]  # type: ignore[operator]
        masked = inputs["labels"] >= 0
        logits = model.cls.predictions(states[masked])  # type: ignore[union-attr, operator]
        total += float(torch.nn.functional.cross_entropy(logits, inputs["labels"][masked], reduction="sum"))
        count += len(rows.masked)
    model.train()
    return total / count


def _peer_run(start: Path, arguments: list[str], dropout: float, seed: int) -> list[tuple[int, float]]:
    """Only the rows' numbers and the rates come from our plan."""
    phase = plan_of(*arguments).phases[0]
    objective = phase.objective
    assert isinstance(objective, MaskedLmObjective)
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = transformers.BertForPreTraining.from_pretrained(start, **rates).to(DEVICE).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.01 * (n - 1)} for n in (1, 2)
    ]
    optimizer, curve = torch.optim.AdamW(groups, eps=1e-6, fused=True), []
    torch.manual_seed(seed)
    for step in range(1, phase.steps + 1):
        rows = objective.shards.train.take(objective.rows_from((step - 1) * phase.batch_size, phase.batch_size))
        model(**Rows.from_arrow(rows).padded(DEVICE)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = phase.lr_at(step)
        optimizer.step()
        optimizer.zero_grad()
        if step % phase.validate_every == 0 or step == phase.steps:
            curve.append((step, _peer_loss(model, objective.shards.validation)))
    return curve


def main() -> None:
    parser = parser_for(__doc__, steps=1000, batch_size=16)
    parser.add_argument("--model", default="tiny")
    study = Study("convergence", options := parser.parse_args())
    transformers.logging.disable_progress_bar()
    shards, start = study.shards("nsp"), study.folder / "start"
    job = [f"data={shards}", f"model={options.model}", "recipe=paper", f"steps={options.steps}", "warmup=0.1"]
    job += [
        f"batch_size={options.batch_size}",
        "optimizer.lr=1e-3",
        f"validation.every={options.steps // _VALIDATIONS}",
    ]
    if not start.exists():
        torch.manual_seed(0)
        # From purely random weights neither side would get to use context in so few tokens, and so test much.
        model = peer_model(config := plan_of(*job).config)
        model.load_state_dict(model.state_dict() | neighbour_start(config))
        model.save_pretrained(shutil.copytree(shards / "tokenizer", start))

    ours, peer = {}, {}
    for dropout, seed in [(0.0, 0), *((0.1, seed) for seed in SEEDS)]:
        name, own = (
            f"dropout-{dropout}-seed-{seed}",
            [*job, f"init={start}", f"model.dropout={dropout}", f"seed={seed}"],
        )
        logged = metrics(study.pretrain(name, *own), "val_mlm_loss")
        ours[dropout, seed] = [(row["step"], row["val_mlm_loss"]) for row in logged if row["step"]]
        peer[dropout, seed] = study.remembered(f"peer-{name}", partial(_peer_run, start, own, dropout, seed))

    off = [side[0.0, 0][-1][1] for side in (ours, peer)]
    on = [[side[0.1, seed][-1][1] for seed in SEEDS] for side in (ours, peer)]
    gap, limit = statistics.fmean(on[0]) - statistics.fmean(on[1]), max(0.03, 3 * standard_error(*on))
    rows: list[list[object]] = [
        ["dropout off", *(f"{loss:.4f}" for loss in off), f"{off[0] - off[1]:+.4f}", 0.02],
        ["dropout 0.1, three seeds", *(mean_and_spread(losses, 4) for losses in on), f"{gap:+.4f}", f"{limit:.2g}"],
    ]
    unigram = ShardSet(shards).unigram_loss
    lines = [
        Line("transformers", peer[0.0, 0], COLOURS[1], "o-"),
        Line("Bertforge", ours[0.0, 0], COLOURS[0], "--"),
        Line("unigram level", [(0, unigram), (options.steps, unigram)], COLOURS[-1], "--"),
    ]
    table = markdown(["validation masked-LM loss", "Bertforge", "`transformers`", "difference", "limit"], rows)
    study.publish(table, line_chart("Validation masked-LM loss, dropout off", lines, legend=True))
    if abs(off[0] - off[1]) > 0.02 or abs(gap) > limit:
        raise SystemExit("the runs differ by more than the limit")


if __name__ == "__main__":
    main()
