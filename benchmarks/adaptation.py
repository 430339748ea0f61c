"""`make adaptation`: Google's BERT-Tiny continued on books, on SST-2's own text without its labels, and on both.

The task keeps only a few of its labels, which is where adaptation is said to help most.
"""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.commands import TINY, bertforge, finetune
from benchmarks.plot import Bar, bar_chart
from benchmarks.study import Study, against, markdown, mean_and_spread, parser_for, with_error_bar
from bertforge.model.config import Head
from bertforge.preprocessing.shards.format import ShardSet
from bertforge.tasks.data.rows import device_of
from bertforge.tasks.kinds import catalogue
from bertforge.tasks.settings import InferenceSettings, TaskSettings
from bertforge.tasks.trained import TrainedModel
from bertforge.train.data.loader import collate


def _shards(out: Path, corpus: Path, *settings: str) -> Path:
    if not (out / "manifest.json").exists():
        bertforge("preprocess", f"input={corpus}", f"tokenizer={TINY}", f"out={out}", "pairs=none", *settings)
    return out


@torch.no_grad()
def _loss(init: str, shards: Path, split: str) -> float:
    model, rows, losses = (
        TrainedModel.open(init).load(Head(), InferenceSettings()),
        getattr(ShardSet(shards), split),
        [],
    )
    for chosen in np.array_split(np.arange(len(rows)), -(-len(rows) // 32)):
        micro = collate(rows.take(chosen), device_of(model))
        losses.append(model.kernels.cross_entropy(model(micro.batch, micro.masked)[0], micro.masked_ids)[0])
    return float(torch.cat(losses).mean())


def _write_task_files(study: Study) -> None:
    task = catalogue.make_task("sst2", TaskSettings())
    for split in ("dev", "train"):
        examples = task.read(study.options.data / f"tasks/glue/SST-2/{split}.tsv", labelled=True).examples
        # Training rows are phrases of a few thousand sentences. The longer ones are mostly those sentences.
        texts = [one.texts[0] for one in examples if split == "dev" or len(one.texts[0].split()) >= 15]
        (study.folder / f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    rows = [
        {"sentence": one.texts[0], "label": one.target}
        for one in random.Random(0).sample(examples, study.options.labels)
    ]
    (study.folder / "labelled.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = parser_for(__doc__, steps=150, batch_size=8)
    parser.add_argument("--labels", type=int, default=1000)
    study = Study("adaptation", options := parser.parse_args())
    folder, whole = study.folder, ("validation_share=0", "dupe_factor=2")
    _write_task_files(study)
    books = _shards(folder / "books", options.data / "corpora/gutenberg-en", "dupe_factor=1")
    reviews, held_out = (_shards(folder / split, folder / f"{split}.jsonl", *whole) for split in ("train", "dev"))

    def continued(name: str, init: str, shards: Path, rows: int) -> str:
        job = [f"init={init}", f"data={shards}", f"steps={options.steps}", f"batch_size={rows}", "optimizer.lr=3e-4"]
        return str(study.pretrain(name, *job))

    # A review is a quarter of a row of a book, so four times the rows are about the same tokens.
    models = {"as published": TINY, "books": continued("on-books", TINY, books, options.batch_size)}
    models["the task's text"] = continued("on-task", TINY, reviews, 4 * options.batch_size)
    models["books, then the task's text"] = continued("on-both", models["books"], reviews, 4 * options.batch_size)

    rows, scores = [], {}
    task = ["task=sst2", f"data={folder}/labelled.jsonl", f"dev={options.data}/tasks/glue/SST-2/dev.tsv", "seeds=3"]
    task += ["epochs=3", "batch_size=32", "optimizer.lr=3e-4"]
    for number, (name, init) in enumerate(models.items()):
        measured = {"books": (books, "validation"), "reviews": (held_out, "train")}
        losses = [
            study.remembered(f"loss-{number}-{text}", partial(_loss, init, *where)) for text, where in measured.items()
        ]
        scores[name] = finetune(folder / f"tuned-{number}", f"init={init}", *task)["by_seed"]["accuracy"]
        gain = f" ({against(scores[name], scores['as published'])})" * bool(number)
        rows.append([name, *(f"{loss:.2f}" for loss in losses), mean_and_spread(scores[name]) + gain])
    table = markdown(["continued on", "loss on held-out books", "loss on SST-2's dev text", "SST-2 accuracy"], rows)
    accuracies: dict[str, Bar] = {name: with_error_bar(own) for name, own in scores.items()}
    panels = {"SST-2 accuracy: mean and standard deviation of three seeds": accuracies}
    panels |= {
        f"masked-LM loss on {text}": {row[0]: float(row[at]) for row in rows}
        for at, text in ((1, "books"), (2, "reviews"))
    }
    study.publish(table, bar_chart("Continuing BERT-Tiny", panels, highlighted="as published"))


if __name__ == "__main__":
    main()
