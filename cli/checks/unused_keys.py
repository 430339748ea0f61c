"""Keys that the user gave, and that other keys or the shards leave without effect.

They get a warning and not an error, because the command still makes sense, and a stored run must resume with the line
that started it. Only the command line is looked at: a recipe holds keys for cases that may not arise.
"""

from collections.abc import Collection, Iterator
from typing import Any

from bertforge.files import stores
from bertforge.preprocessing.settings import CorpusSettings, VocabSettings
from bertforge.train.settings import OBJECTIVE_KEYS, FinetuneSettings, PretrainSettings, ProbeSettings, TrainSettings

# The keys that have no effect, then why, then the remedy.
Unused = tuple[list[str], str, str]
_LEAVE_OUT, _ONE_OF_TWO = "Leave it out.", "Give one of the two."


def _in_training(settings: TrainSettings) -> Iterator[Unused]:
    if settings.optimizer.name != "muon":
        yield ["optimizer.muon_scale"], f"the optimizer is {settings.optimizer.name}", "Set optimizer=muon."
    if settings.warmup_steps is not None:
        yield ["warmup"], "warmup_steps sets the warm-up", _ONE_OF_TWO
    if settings.schedule not in (None, "polynomial"):
        yield ["decay_power"], f"schedule={settings.schedule} has no power", "Set schedule=polynomial."
    if settings.kernels != "auto":
        yield ["kernel_fallback"], f"kernels={settings.kernels} never falls back", "Set kernels=auto."
    if settings.precision != "fp8":
        yield ["bf16_layers"], "no layer is in FP8", "Set precision=fp8."


def _in_finetuning(settings: FinetuneSettings) -> Iterator[Unused]:
    yield ["health.loss_margin", "health.patience"], "fine-tuning has no masked-LM loss to watch", _LEAVE_OUT
    if settings.steps and settings.epochs:
        yield ["epochs"], "steps sets the length", _ONE_OF_TWO
    if settings.select == "best" and not settings.checkpoint.best:
        yield ["checkpoint.best"], "select=best needs that checkpoint", _LEAVE_OUT
    if settings.freeze and settings.optimizer.name == "muon":
        yield ["optimizer.muon_scale"], "Muon is for the layers, which are frozen", _LEAVE_OUT


def _in_pretraining(settings: PretrainSettings, lengths: int) -> Iterator[Unused]:
    second, short = settings.phase2, settings.short_rows
    if budget := "gpu_hours" if settings.gpu_hours else "tokens" if settings.tokens else None:
        yield (
            [name for name in ("steps", "epochs") if getattr(settings, name)],
            f"{budget} sets the length",
            _ONE_OF_TWO,
        )
    elif settings.steps and settings.epochs:
        yield ["epochs"], "steps sets the length", _ONE_OF_TWO
    if settings.decay_steps is not None:
        yield ["decay_share"], "decay_steps sets the decay", _ONE_OF_TWO
    if second.warmup_steps is not None:
        yield ["phase2.warmup"], "phase2.warmup_steps sets the warm-up", _ONE_OF_TWO
    if second.steps is not None and second.epochs is not None:
        yield ["phase2.epochs"], "phase2.steps sets the length", _ONE_OF_TWO
    rest_of_phase_2 = ["phase2.batch_size", "phase2.lr", "phase2.lr_share", "phase2.warmup", "phase2.warmup_steps"]
    own_length = second.epochs if second.steps is None else second.steps
    takes_share = own_length is None
    if not takes_share:
        yield ["phase2.share"], "phase 2 has a length of its own", _LEAVE_OUT
    if not (second.share if takes_share else own_length):
        yield rest_of_phase_2, "phase 2 is skipped", _LEAVE_OUT
    elif lengths == 1:
        cause = f"data={settings.data} holds one length, so there is no phase 2"
        yield (
            ["phase2.steps", "phase2.epochs", *["phase2.share"] * takes_share, *rest_of_phase_2],
            cause,
            "Name a folder with two lengths.",
        )
    elif second.lr is not None:
        yield ["phase2.lr_share"], "phase2.lr sets the learning rate", _ONE_OF_TWO
    if not short.first:
        yield ["short_rows.hold", "short_rows.until"], "no rows are cut", "Set short_rows.first."
    elif short.hold > short.until:
        yield ["short_rows.hold"], f"rows are whole from short_rows.until={short.until} on", "Raise that."
    if not settings.fresh_masks and (settings.masking or settings.mask_rate or settings.mask_rate_end):
        yield ["fresh_masks"], "masking, mask_rate and mask_rate_end draw fresh masks", "Set them to null."
    if settings.init:
        yield ["model.short_theta"], "a model from init keeps its own theta", "Set model.global_theta to change that."
    elif settings.model.family != "modernbert":
        yield ["model.short_theta"], "the model has no rotary positions", _LEAVE_OUT
    if settings.init and settings.model.neighbour_start:
        yield ["model.neighbour_start"], "the weights come from init", _LEAVE_OUT


def _of_the_objective(settings: PretrainSettings) -> Iterator[Unused]:
    objective = settings.objective
    for name, keys in OBJECTIVE_KEYS.items():
        if objective.name != name:
            yield [f"objective.{key}" for key in keys], f"the objective is {objective.name}", f"Set objective={name}."
    if objective.name == "rtd":
        yield ["pair_loss_weight"], "objective=rtd has no pair loss", _LEAVE_OUT
        yield ["checkpoint.best"], "no loss says which step of objective=rtd is the best", _LEAVE_OUT
    if objective.name == "distill" and not objective.mlm_weight:
        names = ["fresh_masks", "masking", "mask_rate", "mask_rate_end", "pair_loss_weight"]
        yield names, "the student learns only the teacher's relations", "Set objective.mlm_weight."


def _of_the_probe(probe: ProbeSettings) -> Iterator[Unused]:
    if not (probe.task or probe.data):
        names = [f"probe.{name}" for name in vars(probe) if name not in ("task", "data")]
        yield names, "there is no probe", "Set probe.task and probe.data."
    elif probe.steps and probe.epochs:
        yield ["probe.epochs"], "probe.steps sets the length", _ONE_OF_TWO


def _in_preprocessing(settings: CorpusSettings) -> Iterator[Unused]:
    if isinstance(settings, VocabSettings):
        yield [f"sources.{name}.language" for name in settings.sources], "vocab finds no sentences", _LEAVE_OUT
    if isinstance(settings, VocabSettings) and not settings.extend:
        yield ["new_words"], "a new vocabulary is trained", "Set size, or name the vocabulary to add to with extend."
    if isinstance(settings, VocabSettings) and settings.words:
        names = ["runner", "runner_options", "workers", "scratch", "dask.address", "dask.slurm"]
        names += ["new_words", "sample_mb", "format", "encoding", "text_field", "separator", "header", "skip_bad"]
        names += [f"clean.{name}" for name in vars(settings.clean)]
        yield names, "with words, no corpus is read", _LEAVE_OUT
    elif settings.dask.address and settings.dask.slurm:
        yield ["dask.slurm"], "the workers are those of dask.address", _ONE_OF_TWO


def hydra_warnings(overrides: list[str], settings_use_hydra: bool) -> Iterator[str]:
    """For Hydra's own overrides, in a run that is no sweep."""
    for key in (word.lstrip("+~").partition("=")[0] for word in overrides):
        if key.startswith(("hydra/launcher", "hydra.launcher", "hydra/sweeper", "hydra.sweep")):
            yield f"{key} has no effect: this is no sweep. Add -m."
        elif key not in ("hydra.searchpath", "hydra.mode") and not settings_use_hydra:
            yield f"{key} has no effect: a command stays in this folder, and writes only to out. {_LEAVE_OUT}"


def warnings_for(settings: Any, given: Collection[str]) -> Iterator[str]:
    """`given` are the keys on the command line."""
    unused: list[Unused] = []
    if isinstance(settings, CorpusSettings):
        unused += _in_preprocessing(settings)
    if isinstance(settings, TrainSettings):
        unused += _in_training(settings)
    if isinstance(settings, FinetuneSettings):
        unused += _in_finetuning(settings)
    if isinstance(settings, PretrainSettings):
        from bertforge.preprocessing.shards.format import finished_folders  # it imports Arrow

        lengths = len(finished_folders(stores.locate(settings.data, "data")))
        unused += _in_pretraining(settings, lengths)
        unused += _of_the_objective(settings)
        unused += _of_the_probe(settings.probe)
    for names, cause, remedy in unused:
        yield from (f"{name} has no effect: {cause}. {remedy}" for name in names if name in given)
