"""The table of commands. A command's code is imported only when it runs."""

from collections.abc import Callable
from dataclasses import dataclass

from bertforge.preprocessing.settings import InspectSettings, PreprocessSettings, VocabSettings
from bertforge.tasks.settings import EmbedSettings, EvaluateSettings, FillMaskSettings, PredictSettings
from bertforge.train.settings import (
    DoctorSettings,
    ExportSettings,
    FinetuneSettings,
    PretrainSettings,
    ReportSettings,
    SyncSettings,
)


@dataclass(frozen=True)
class Command:
    summary: str
    settings: type
    module: str  # has run(settings)
    groups: tuple[str, ...] = ()  # with groups, it has a file in conf/ under its own name
    defaults: Callable[[dict[str, str]], dict[str, str]] = lambda given: {}
    positional: str | None = None  # the key that a word without one is given to
    starts_ranks: bool = False  # then it has run(settings, command line)


def _pretrain_defaults(given: dict[str, str]) -> dict[str, str]:
    """Overrides that follow from the user's own, which then override them."""
    defaults = {f"{phase}steps": "null" for phase in ("", "phase2.") if f"{phase}epochs" in given}
    if given.get("init", "null") != "null":
        return defaults | {"recipe": "continue"}  # and no model: the sizes come from init
    model = given.get("model", "base")
    return defaults | {"model": model, "recipe": "nvidia" if model in ("base", "large") else "paper"}


COMMANDS = {
    "vocab": Command(
        "train a vocabulary on a corpus, or extend one", VocabSettings, "bertforge.preprocessing.commands.vocab"
    ),
    "preprocess": Command(
        "turn a corpus into shards of masked pairs", PreprocessSettings, "bertforge.preprocessing.commands.preprocess"
    ),
    "inspect": Command(
        "print the shards' statistics and a few rows", InspectSettings, "bertforge.preprocessing.commands.inspect"
    ),
    "pretrain": Command(
        "pretrain a BERT on shards",
        PretrainSettings,
        "bertforge.train.commands.pretrain",
        groups=("model", "optimizer", "recipe"),
        defaults=_pretrain_defaults,
        starts_ranks=True,
    ),
    "finetune": Command(
        "train a BERT for a task, and score it",
        FinetuneSettings,
        "bertforge.train.commands.finetune",
        groups=("optimizer",),
        starts_ranks=True,
    ),
    "evaluate": Command(
        "score a fine-tuned model on a labelled file", EvaluateSettings, "bertforge.tasks.commands.evaluate"
    ),
    "predict": Command(
        "write a fine-tuned model's predictions for a file", PredictSettings, "bertforge.tasks.commands.predict"
    ),
    "embed": Command("write vectors for texts, words or tokens", EmbedSettings, "bertforge.tasks.commands.embed"),
    "export": Command(
        "turn a checkpoint into a Hugging Face folder", ExportSettings, "bertforge.train.commands.export"
    ),
    "fill-mask": Command("predict the [MASK] tokens of a text", FillMaskSettings, "bertforge.tasks.commands.fill_mask"),
    "sync": Command("upload a run to W&B", SyncSettings, "bertforge.train.commands.sync", positional="run"),
    "report": Command(
        "write runs as one HTML page", ReportSettings, "bertforge.train.commands.report", positional="runs"
    ),
    "doctor": Command(
        "check this machine's GPUs, kernels and links",
        DoctorSettings,
        "bertforge.train.commands.doctor",
        starts_ranks=True,
    ),
}
