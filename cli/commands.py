"""The table of commands. A command's code is imported only when it runs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from bertforge.preprocessing.settings import InspectSettings, PreprocessSettings, VocabSettings
from bertforge.tasks.settings import EmbedSettings, EvaluateSettings, FillMaskSettings, PredictSettings
from bertforge.train.commands.slurm import SlurmSettings
from bertforge.train.settings import (
    DoctorSettings,
    ExportSettings,
    FinetuneSettings,
    PretrainSettings,
    ReportSettings,
    SyncSettings,
)
from bertforge.train.study.settings import StudySettings

Choices = dict[str, str | None]  # for each group its option, or None for none


@dataclass(frozen=True)
class Command:
    summary: str
    settings: type
    folder: str  # its code is `run(settings)` in FOLDER/commands/NAME.py
    groups: tuple[str, ...] = ()  # its folders in conf/
    # From the options that are chosen and whether there is an init, the options of the other groups.
    usual_groups: Callable[[Choices, bool], Choices] = lambda chosen, has_init: {}
    positional: str | None = None  # the key that a word without one is given to
    starts_ranks: bool = False  # then it has run(settings, command line)
    resumes: bool = False  # then its out is a run's folder, and `run` also takes the Invocation
    composes: bool = False  # then it has run(settings, a function from another command's words to its settings)


_RECIPE_OF_MODEL = {
    "base": "nvidia",
    "large": "nvidia",
    "modernbert_tiny": "modernbert",
    "modernbert_base": "modernbert",
    "modernbert_large": "modernbert_large",
}


def _pretrain_groups(chosen: Choices, has_init: bool) -> Choices:
    if has_init:
        return {"optimizer": "lamb", "recipe": "continue"}  # and no model: the sizes come from init
    model = chosen.get("model", "base")
    recipe = _RECIPE_OF_MODEL.get(str(model), "paper")
    if chosen.get("objective") in ("rtd", "distill"):  # the other recipes' rates were tuned for masked LM alone
        recipe = "fast"
    return {"model": model, "optimizer": "lamb", "recipe": recipe}


COMMANDS = {
    "vocab": Command("train a vocabulary on a corpus, or extend one", VocabSettings, "preprocessing"),
    "preprocess": Command("turn a corpus into shards of masked rows", PreprocessSettings, "preprocessing"),
    "inspect": Command("print the shards' statistics and a few rows", InspectSettings, "preprocessing"),
    "pretrain": Command(
        "pretrain an encoder on shards",
        PretrainSettings,
        "train",
        groups=("model", "optimizer", "recipe", "objective"),
        usual_groups=_pretrain_groups,
        starts_ranks=True,
        resumes=True,
    ),
    "finetune": Command(
        "train an encoder for a task, and score it",
        FinetuneSettings,
        "train",
        groups=("optimizer",),
        starts_ranks=True,
        resumes=True,
    ),
    "evaluate": Command(
        "score a fine-tuned model on a labelled file, or a pretrained one on text", EvaluateSettings, "tasks"
    ),
    "predict": Command("write a fine-tuned model's predictions for a file", PredictSettings, "tasks"),
    "embed": Command("write vectors for texts, words or tokens", EmbedSettings, "tasks"),
    "export": Command("turn a checkpoint into a Hugging Face folder", ExportSettings, "train"),
    "fill-mask": Command("predict the [MASK] tokens of a text", FillMaskSettings, "tasks"),
    "sync": Command("upload a run to W&B", SyncSettings, "train", positional="run"),
    "report": Command("write runs as one HTML page", ReportSettings, "train", positional="runs"),
    "slurm": Command("write the Slurm job scripts to a folder", SlurmSettings, "train"),
    "study": Command(
        "check the study that compares the objectives, or tabulate it", StudySettings, "train", composes=True
    ),
    "doctor": Command(
        "check this machine's GPUs, kernels and links",
        DoctorSettings,
        "train",
        starts_ranks=True,
    ),
}


def module_of(name: str) -> str:
    return f"bertforge.{COMMANDS[name].folder}.commands.{name.replace('-', '_')}"


def own_command(words: list[str]) -> list[str]:
    """Starts `bertforge` with these words, from this Python."""
    return [sys.executable, "-P", "-m", "bertforge.cli", *words]
