"""`make task-scores TASKS=FOLDER`: published models' scores, and BERT-Tiny's after fine-tuning, with its speed.

The peer is a plain `transformers` loop on the same rows, with the same batch size, threads and allocator settings. It
pads each batch to its longest row before the clock starts, and has SDPA, dropout, clipping and fused AdamW.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.commands import TINY, bertforge, finetune, metrics, with_spread
from benchmarks.plans import settings_of
from bertforge.train.checkpoint.init import InitCheckpoint
from bertforge.train.commands.finetune_plan import TaskJob
from bertforge.train.hardware import keep_freed_memory

_SQUAD_MODEL = "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad"
_GLUE = {"stsb": "pearson", "mrpc": "accuracy", "rte": "accuracy", "sst2": "accuracy"}
_TIMED_STEPS, _WARM_UP = 70, 10


def _squad_rows(source: Path, chosen: slice, target: Path) -> Path:
    paragraphs = [
        paragraph for article in json.loads(source.read_bytes())["data"] for paragraph in article["paragraphs"]
    ]
    rows = [question | {"context": paragraph["context"]} for paragraph in paragraphs for question in paragraph["qas"]]
    target.write_text("".join(json.dumps(row) + "\n" for row in rows[chosen]))
    return target


def _evaluate(out: Path, *arguments: str) -> str:
    if not out.exists():
        bertforge("evaluate", *arguments, f"out={out}")
    scores = json.loads((out / "scores.json").read_text())
    return ", ".join(f"{name} {scores[name]:.3f}" for name in ("exact_match", "f1") if name in scores)


def published(tasks: Path, out: Path) -> Iterator[str]:
    yield "NER, eng.testb: " + _evaluate(out / "ner", "init=dslim/bert-base-NER", f"data={tasks}/conll2003/eng.testb")
    sample = _squad_rows(tasks / "squad-v1.1/dev-v1.1.json", slice(None, None, 40), out / "every-40th.jsonl")
    for length in (384, 128):
        scores = _evaluate(out / f"squad-{length}", f"init={_SQUAD_MODEL}", f"data={sample}", f"max_len={length}")
        yield f"SQuAD 1.1, every 40th question, max_len={length}: {scores}"


def _peer_rate(arguments: list[str]) -> float:
    job = TaskJob.prepare(settings_of("finetune", *arguments), InitCheckpoint.open(TINY))
    phase, device = job.plan(0, "unused").phases[0], torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = (
        transformers.BertForSequenceClassification.from_pretrained(TINY, num_labels=job.head.outputs).to(device).train()
    )
    optimizer, tokens, seconds = torch.optim.AdamW(model.parameters(), phase.schedule.lr, fused=True), 0, 0.0
    for step in range(_TIMED_STEPS):
        rows = np.random.default_rng(step).choice(len(job.train), phase.batch_size, replace=False)
        batch, targets = job.train.batch(rows, device), torch.from_numpy(job.train.targets_of(rows)).to(device)
        flat = batch.ids, torch.ones_like(batch.ids), batch.segments
        inputs = [pad_sequence(list(one.split(batch.sequences.lengths.tolist())), batch_first=True) for one in flat]
        start = time.perf_counter()
        loss = model(*inputs, labels=targets.float() if job.head.is_regression else targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        if step >= _WARM_UP:
            tokens, seconds = tokens + len(batch.ids), seconds + time.perf_counter() - start
    return tokens / seconds


def glue(tasks: Path, out: Path) -> Iterator[str]:
    for task, name in _GLUE.items():
        scores = finetune(out / task, f"task={task}", f"init={TINY}", f"data={tasks}/glue", "seeds=3")
        yield f"{task}: {name} {with_spread(scores, name)} (baseline {scores['baseline'][name]:.1f})"


def speed(tasks: Path, out: Path) -> Iterator[str]:
    for task in _GLUE:
        arguments = [f"task={task}", f"init={TINY}", f"data={tasks}/glue"]
        with tempfile.TemporaryDirectory(dir=out) as run:
            finetune(Path(run), *arguments, f"steps={_TIMED_STEPS}", f"log_every={_WARM_UP}")
            ours = 1 / np.mean([1 / row["tokens_per_second"] for row in metrics(Path(run), "loss")[1:]])
        peer = _peer_rate(arguments)
        yield f"{task}: {ours:,.0f} tokens/s, transformers {peer:,.0f}: {ours / peer:.2f} times"


def other_heads(tasks: Path, out: Path) -> Iterator[str]:
    unanswerable = _squad_rows(tasks / "squad-v2.0/dev-half-v2.0.json", slice(0, 64 * 90, 90), out / "squad2.jsonl")
    (swag := out / "swag.csv").write_text("".join((tasks / "swag/val.csv").read_text().splitlines(True)[:65]))
    squad = tasks / "squad-v1.1"
    fit = ["batch_size=16", "optimizer.lr=1e-3", "epochs=25"]
    jobs = {
        "ner": ("f1", ["task=ner", f"data={tasks}/conll2003", "epochs=2", "optimizer.lr=3e-4"]),
        "cnn": ("accuracy", ["task=sst2", f"data={tasks}/glue", "head=cnn", "freeze=true", "epochs=1"]),
        "squad": ("f1", ["task=squad", f"data={squad}", "epochs=1", "optimizer.lr=5e-4"]),
        "squad2-fit": ("exact_match", ["task=squad", f"data={unanswerable}", f"dev={unanswerable}", *fit]),
        "choice-fit": ("accuracy", ["task=choice", f"data={swag}", f"dev={swag}", *fit]),
    }
    for title, (name, arguments) in jobs.items():
        scores = finetune(out / title, f"init={TINY}", *arguments)
        yield f"{title}: {name} {scores[name]:.1f} (baseline {scores['baseline'][name]:.1f})"


def main() -> None:
    sections = {section.__name__: section for section in (published, glue, speed, other_heads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="holds glue/, conll2003/, squad-v1.1/, squad-v2.0/ and swag/")
    parser.add_argument("--only", choices=sections, action="append")
    parser.add_argument("--out", type=Path, default=Path("runs/task-scores"))
    arguments = parser.parse_args()
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in arguments.only or sections:
        (arguments.out / name).mkdir(parents=True, exist_ok=True)
        for line in sections[name](arguments.tasks, arguments.out / name):
            print(line, flush=True)


if __name__ == "__main__":
    main()
