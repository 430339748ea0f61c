"""`make objectives`: the paper's recipe, `fast`, `rtd` and `distill` at equal FLOPs, scored after fine-tuning.

A generator's and a teacher's FLOPs count. Those of making the teacher do not.
"""

from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import TINY, finetune
from benchmarks.plans import plan_of
from benchmarks.plot import bar_chart
from benchmarks.small_vocabulary import with_small_vocabulary
from benchmarks.study import Study, against, markdown, mean_and_spread, parser_for, with_error_bar
from bertforge.train.budget.work import step_work

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class _Contender(NamedTuple):
    title: str
    keys: str
    shares: tuple[float, ...]  # of the FLOPs
    teacher: str | None = None


_CONTENDERS = {
    "fast": _Contender("fast", "recipe=fast", (1, 0.5)),
    "rtd": _Contender("rtd", "objective=rtd", (1, 0.5)),
    "rtd-detached": _Contender("rtd, detached", "objective=rtd objective.sharing=detached", (0.5,)),
    "distill": _Contender("distill MiniLM-L6", "objective=distill", (1, 0.5), _MINILM),
    "paper": _Contender("paper", "recipe=paper", (1,)),
    "distill-tiny": _Contender("distill BERT-Tiny", "objective=distill", (0.5,), TINY),
}
# title: (task, folder, score, learning rate)
_TASKS = {"CoNLL-2003 F1": ("ner", "conll2003", "f1", 1e-3), "STS-B Pearson": ("stsb", "glue", "pearson", 3e-4)}


def _teacher(study: Study, name: str) -> Path:
    return with_small_vocabulary(name, study.folder / "teachers" / name.rpartition("/")[2])


def _pretrain(study: Study, name: str, contender: _Contender, share: float) -> tuple[Path, int]:
    """(the run, the tokens that its FLOPs buy)"""
    options = study.options
    shards = study.shards("none", _teacher(study, _MINILM))
    job = [f"data={shards}", f"model={options.model}", f"batch_size={options.batch_size}", *contender.keys.split()]
    job += [f"teacher={_teacher(study, contender.teacher)}"] if contender.teacher else []
    plan = plan_of(*job)
    work = step_work(plan.config, plan.phases[0])
    steps = round(share * options.flops / work.flops)
    run = study.pretrain(f"{name}-{share:g}", *job, f"steps={steps}", "validation.every=0", "checkpoint.every=200")
    return run, round(steps * work.tokens)


def _scores(study: Study, run: Path, title: str) -> list[float]:
    task, folder, score, lr = _TASKS[title]
    keys = [f"task={task}", f"init={run}", f"data={study.options.data}/tasks/{folder}", f"optimizer.lr={lr}"]
    keys += [f"steps={study.options.task_steps}", "seeds=3"]
    return finetune(Path(f"{run}-{task}"), *keys)["by_seed"][score]


def main() -> None:
    parser = parser_for(__doc__, steps=None, batch_size=16)
    parser.add_argument("--flops", type=float, default=1e13)
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--task-steps", type=int, default=300)
    study, rows = Study("objectives", parser.parse_args()), []
    results: dict[str, dict[str, list[float]]] = {}
    for name, contender in _CONTENDERS.items():
        for share in contender.shares:
            run, tokens = _pretrain(study, name, contender, share)
            scores = {title: _scores(study, run, title) for title in _TASKS}
            results[f"{contender.title}, {share:.0%}"] = scores
            cells = [
                f"{mean_and_spread(own)} ({against(own, results['fast, 100%'][title])})"
                for title, own in scores.items()
            ]
            rows.append([contender.title, f"{share:.0%}", f"{tokens:,}", *cells])
    panels = {title: {name: with_error_bar(own[title]) for name, own in results.items()} for title in _TASKS}
    plot = bar_chart("Scores by objective and share of the FLOPs: three seeds", panels, highlighted="fast, 100%")
    study.publish(markdown(["pretraining", "FLOPs", "tokens", *_TASKS], rows), plot)


if __name__ == "__main__":
    main()
