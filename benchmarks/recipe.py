"""`make recipe`: `recipe=fast` at BERT-Tiny, and at another size against AdamW with twice the tokens.

Both sides try the same rates, and keep the one with the lowest validation loss.
"""

from pathlib import Path

from benchmarks.commands import finetune, metrics
from benchmarks.study import Study, against, markdown, mean_and_spread, parser_for
from bertforge.preprocessing.shards.format import ShardSet
from bertforge.train.monitor.charts import Line, line_chart
from bertforge.train.monitor.page import COLOURS

_RATES = (5e-4, 1e-3, 2e-3)


def _curve(run: Path) -> list[tuple[float, float]]:
    """The validation loss by tokens seen."""
    tokens = {row["step"]: row["tokens"] for row in metrics(run, "tokens")}
    return [(tokens[row["step"]], row["val_mlm_loss"]) for row in metrics(run, "val_mlm_loss")]


def _compare(study: Study, shards: Path) -> tuple[list[str], list[Line]]:
    options, rows, lines, scores = study.options, [], [], []
    # As in the recipe, a rate that holds and no dropout, which both suit a short run.
    sides = {
        "AdamW": ["recipe=paper", "model.dropout=0", "warmup=0.05", "decay_share=0.3", "optimizer.betas=[0.9,0.98]"]
    }
    for colour, (side, keys) in zip(COLOURS[1:], (sides | {"fast": ["recipe=fast"]}).items(), strict=False):
        steps = options.steps // (2 if side == "fast" else 1)
        job = [f"data={shards}", f"model={options.model}", f"steps={steps}", f"batch_size={options.batch_size}", *keys]
        job += ["log_every=1", f"validation.every={steps // 3}"]
        runs = {lr: study.pretrain(f"{options.model}-{side}-{lr}", *job, f"optimizer.lr={lr}") for lr in _RATES}
        best = min(runs.values(), key=lambda run: _curve(run)[-1][1])
        task = ["task=ner", f"init={best}", f"data={options.data}/tasks/conll2003", "optimizer.lr=5e-4", "seeds=3"]
        scores.append(finetune(Path(f"{best}-ner"), *task, f"steps={options.task_steps}")["by_seed"]["f1"])
        tried = ", ".join(f"{_curve(run)[-1][1]:.2f} at {lr:g}" for lr, run in runs.items())
        rows.append(
            [f"`model={options.model}`, {side}", f"{_curve(best)[-1][0]:,}", tried, mean_and_spread(scores[-1])]
        )
        lines.append(Line(f"{options.model}, {side}", _curve(best), colour, "o-"))
    rows[-1][-1] += f" ({against(scores[1], scores[0])})"
    return markdown(["", "tokens", "validation loss by rate", "NER F1 of the best"], rows), lines


def main() -> None:
    parser = parser_for(__doc__, steps=1000, batch_size=16)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--task-steps", type=int, default=150)
    parser.add_argument("--only", choices=["tiny", "comparison"])
    study = Study("recipe", options := parser.parse_args())
    shards, table, lines = study.shards("none"), [], []
    if options.only != "comparison":
        curve = _curve(
            study.pretrain("tiny", f"data={shards}", "model=tiny", "recipe=fast", "steps=2000", "batch_size=32")
        )
        table += [
            f"`model=tiny recipe=fast steps=2000 batch_size=32`: {curve[-1][1]:.3f} after {curve[-1][0]:,} tokens",
            "",
        ]
        lines.append(Line("tiny, fast", curve, COLOURS[0], "o-"))
    if options.only != "tiny":
        more_rows, more_lines = _compare(study, shards)
        table, lines = table + more_rows, lines + more_lines
    unigram, end = ShardSet(shards).unigram_loss, max(line.points[-1][0] for line in lines)
    lines.append(Line("unigram level", [(0, unigram), (end, unigram)], COLOURS[-1], "--"))
    study.publish(table, line_chart("Validation masked-LM loss", lines, "tokens", legend=True))


if __name__ == "__main__":
    main()
