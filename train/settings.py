"""The keys of the commands that train, and that read a run. The files in conf/ give the defaults that are missing."""

from dataclasses import dataclass, field
from typing import Any

from bertforge.files.keys import REQUIRED, key
from bertforge.preprocessing.settings import MASKINGS
from bertforge.tasks.settings import ALLOW_PICKLE, TASKS, TaskSettings

_OPTIMIZERS = ("lamb", "adamw", "stableadamw", "muon")
_SCHEDULES = ("linear", "cosine", "polynomial", "one_minus_sqrt")
_OBJECTIVES = ("mlm", "rtd", "distill")
_SINGLE_TASKS = tuple(task for task in TASKS if task != "glue")
_BY_SIZE = ("optimizer.lr", "batch_size", "phase2.batch_size", "mask_rate_end")
FAMILY_NAMES = ("bert", "roberta", "xlm-roberta", "modernbert")
_DROPOUT = "dropout on hidden states and attention weights; null is 0.1, or 0 for modernbert"
_TUNE = ("auto", "true", "false")


@dataclass
class ModelSettings:
    family: str | None = key(None, "the architecture; null is bert, or what init has", choices=FAMILY_NAMES)
    layers: int | None = key(None, "encoder layers", least=1)
    hidden: int | None = key(None, "width of the hidden states", least=1)
    heads: int | None = key(None, "attention heads", least=1)
    intermediate: int | None = key(None, "width of the feed-forward layers", least=1)
    max_positions: int | None = key(
        None, "the longest sequence; null is 512, 8,192 for modernbert, or what init has", least=8, most=32768
    )
    window: int | None = key(
        None, "modernbert: tokens that a local layer sees on each side; null is 64, or init's", least=1, most=32768
    )
    global_every: int | None = key(None, "modernbert: one layer in so many is global; null is 3, or init's", least=1)
    global_theta: float | None = key(
        None, "modernbert: the global layers' rotary base; null is 160,000, or init's", least=1
    )
    short_theta: float | None = key(
        None, "modernbert, without init: the global layers' base in a phase 1 of up to 1,024 tokens", least=1
    )
    local_theta: float | None = key(
        None, "modernbert: the local layers' rotary base; null is 10,000, or init's", least=1
    )
    neighbour_start: bool = key(False, "without init, start with some heads looking at the neighbouring tokens")
    dropout: float | None = key(None, _DROPOUT, least=0, most=0.99)


@dataclass
class OptimizerSettings:
    name: str = key(REQUIRED, "the algorithm; choose it with optimizer=", choices=_OPTIMIZERS)
    lr: float = key(REQUIRED, "peak learning rate", least=0)
    betas: list[float] = key([0.9, 0.999], "how slowly the optimizer's two moments decay", least=0, most=0.999999)
    eps: float = key(1e-6, "added to the root of the second moment", least=1e-30)
    weight_decay: float = key(
        0.01, "weight decay, on all but biases and LayerNorm; stableadamw's is not multiplied by the lr", least=0
    )
    muon_scale: float = key(1.0, "with muon, the layers' matrices take this multiple of optimizer.lr", least=0)


@dataclass
class FinetuneOptimizerSettings(OptimizerSettings):
    name: str = key("adamw", "the algorithm; choose it with optimizer=", choices=_OPTIMIZERS)
    lr: float | None = key(None, "peak learning rate; null is 1e-4 for tiny and mini, 3e-5 for base", least=0)  # type: ignore[assignment]
    eps: float = key(1e-8, "added to the root of the second moment", least=1e-30)


@dataclass
class ObjectiveSettings:
    name: str = key("mlm", "what is learnt; choose it with objective=", choices=_OBJECTIVES)
    generator_hidden: int | None = key(
        None, "rtd: the generator's width; null is a quarter of the model's, or a third of base's", least=1
    )
    generator_layers: int | None = key(None, "rtd: the generator's layers; null is as many as the model's", least=1)
    sharing: str = key(
        "joint",
        "rtd: joint embeddings learn from both losses; detached ones take a correction for detection",
        choices=("joint", "detached"),
    )
    detection_weight: float = key(50.0, "rtd: the detection loss counts this much beside the generator's", least=1e-6)
    temperature: float = key(1.0, "rtd: the generator's samples are drawn at this temperature", least=1e-3, most=1e3)
    teacher_layer: int | None = key(None, "distill: the teacher's layer to learn from; null is its last", least=1)
    relation_heads: int | None = key(
        None, "distill: parts to cut queries, keys and values into; null is the most that fit, up to 48", least=1
    )
    mlm_weight: float = key(0.0, "distill: the masked-LM loss counts this much; 0 trains no such head", least=0)


# The keys under `objective` that only one objective reads.
OBJECTIVE_KEYS = {
    "rtd": ("generator_hidden", "generator_layers", "sharing", "detection_weight", "temperature"),
    "distill": ("teacher_layer", "relation_heads", "mlm_weight"),
}


@dataclass
class ShortRowSettings:
    first: int | None = key(None, "cut the first steps' rows to this many tokens; null leaves them whole", least=2)
    hold: float = key(0.2, "share of the first phase's steps for which they stay that short", least=0, most=1)
    until: float = key(0.6, "share of those steps by which rows have grown whole", least=0, most=1)


@dataclass
class SecondPhaseSettings:
    steps: int | None = key(None, "steps on the longer shards, if data holds two lengths; 0 skips them", least=0)
    epochs: float | None = key(None, "instead of phase2.steps, passes over those shards", least=0)
    share: float = key(
        0.1, "if it has no length of its own, its share of the tokens or gpu_hours; 0 skips it", least=0, most=0.99
    )
    batch_size: int | None = key(None, "rows in a step, over all ranks; null keeps phase 1's tokens a step", least=1)
    lr: float | None = key(None, "peak learning rate of phase 2; null follows phase2.lr_share", least=0)
    lr_share: float = key(1.0, "if phase2.lr is null, it is this share of optimizer.lr", least=0)
    warmup: float = key(REQUIRED, "share of phase 2's steps over which the learning rate rises", least=0, most=1)
    warmup_steps: int | None = key(None, "instead of phase2.warmup, a number of steps", least=0)


@dataclass
class CheckpointSettings:
    every: int = key(REQUIRED, "steps between checkpoints; 0 saves only at the end of a phase", least=0)
    minutes: float = key(30.0, "also save after this many minutes without a save; 0 does not", least=0)
    keep: int = key(3, "latest checkpoints to keep, besides each phase's last and the best", least=1)
    best: bool = key(True, "save and keep the step with the current phase's best validation")


@dataclass
class FinetuneCheckpointSettings(CheckpointSettings):
    every: int = key(0, "steps between checkpoints; 0 saves only at the end", least=0)
    keep: int = key(1, "latest checkpoints to keep, besides the best", least=1)
    best: bool = key(False, "save and keep the epoch with the best dev score")


@dataclass
class CacheSettings:
    folder: str | None = key(None, "where each node keeps what it fetches of data=URL; null is in TMPDIR, else /tmp")
    gb: float = key(10.0, "the most that folder holds, for all of a node's ranks together", least=1e-9, most=1e9)


@dataclass
class HealthSettings:
    max_skips: int = key(5, "stop after this many non-finite gradients in a row (16 more in fp16)", least=1)
    loss_margin: float = key(1.5, "how far above its best the masked-LM loss may be", least=0)
    relation_margin: float = key(0.5, "how far the relation loss may rise, if that is over half its level", least=0)
    patience: int = key(50, "stop after this many steps in a row past a margin, or with detection collapsed", least=1)


@dataclass
class ValidationSettings:
    every: int = key(REQUIRED, "steps between validations; 0 validates only at the end of a phase", least=0)


@dataclass
class ProbeSettings(TaskSettings):
    """Those that say how the files are read are `finetune`'s."""

    task: str | None = key(None, "now and then, fine-tune a copy on this task and log its score", choices=_SINGLE_TASKS)
    every: int = key(0, "steps between probes; 0 probes only at the end of a phase", least=0)
    dev: str | None = key(None, "the file to score on; null is the dev file in probe.data, or examples held out")
    examples: int = key(4000, "most examples to train on, which are the same ones each time; 0 is all", least=0)
    dev_examples: int = key(2000, "most examples to score on; 0 is all", least=0)
    epochs: float | None = key(None, "passes over the examples; null is as in finetune", least=1e-9)
    steps: int | None = key(None, "instead of probe.epochs, optimizer steps", least=1)
    batch_size: int | None = key(None, "examples or windows a step; null is as in finetune", least=1)
    lr: float | None = key(None, "peak learning rate; null is finetune's for the model's size", least=0)
    seed: int = key(0, "fixes the probe's head, order of examples and dropout", least=0, most=2**63 - 1)
    micro_batch_tokens: int = key(4096, "most tokens in a forward pass of the probe", least=1)


@dataclass
class WandbSettings:
    mode: str = key(
        "auto",
        "auto follows WANDB_DISABLED and WANDB_MODE, else is online",
        choices=("auto", "online", "offline", "disabled"),
    )
    project: str | None = key(None, "null is WANDB_PROJECT, else bertforge")
    entity: str | None = key(None, "the W&B team or user; null is WANDB_ENTITY, else your default")
    name: str | None = key(None, "the run's name; null is WANDB_NAME, else the name of out")
    id: str | None = key(None, "the run's id from now on; null is WANDB_RUN_ID, else the one in run.json")
    group: str | None = key(None, "the group to show the run in; null is WANDB_RUN_GROUP")
    job_type: str | None = key(None, "the kind of run; null is WANDB_JOB_TYPE, else the command's name")
    tags: list[str] = key([], "such as [baseline,legal]; none is WANDB_TAGS")
    notes: str | None = key(None, "a description of the run; null is WANDB_NOTES")
    log_model: bool = key(False, "upload the finished model as an artifact")


@dataclass
class MachineSettings:
    device: str = key("auto", "auto takes GPUs if there are any", choices=("auto", "cuda", "cpu"))
    nproc: int | None = key(None, "local ranks to start; null is one per GPU, or one on a CPU", least=1, most=256)
    precision: str = key(
        "auto",
        "auto is bf16, fp16 before A100, fp32 on a CPU; fp8 is bf16 with the layers' products in FP8",
        choices=("auto", "bf16", "fp16", "fp32", "fp8"),
    )
    tune: str = key("auto", "time kernels and micro-batch sizes first; auto does so on a GPU", choices=_TUNE)


@dataclass
class DoctorSettings(MachineSettings):
    tune: str = key("true", "time kernels and micro-batch sizes, and print the table", choices=_TUNE)
    family: str = key("bert", "whose kernels to try; bert's serve RoBERTa too", choices=("bert", "modernbert"))


@dataclass
class TrainSettings(MachineSettings):
    out: str = key(REQUIRED, "the run's folder; the same command on the same out resumes")
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: str | None = key(
        None, "the learning rate's decay after the warm-up; null is the recipe's own", choices=_SCHEDULES
    )
    decay_power: float = key(1.0, "power of a polynomial decay: 1 is linear, 0.5 a square root", least=0)
    warmup_steps: int | None = key(None, "instead of warmup, a number of steps", least=0)
    clip_norm: float = key(1.0, "clip the gradient to this norm; 0 does not clip", least=0)
    seed: int = key(0, "fixes the initial weights, the order of rows and dropout", least=0, most=2**63 - 1)
    zero: int = key(1, "ZeRO stage: 1 shards the optimizer, 2 also gradients, 3 also weights", choices=(1, 2, 3))
    deepspeed: dict[str, Any] = key(
        {}, "deepspeed.KEY=VALUE is merged into DeepSpeed's config, if it is known to be safe"
    )
    kernels: str = key("auto", "auto is Triton on a GPU and PyTorch on a CPU", choices=("auto", "triton", "torch"))
    kernel_fallback: bool | None = key(
        None, "if Triton fails its check, kernels=auto goes on with PyTorch; null is true on one node only"
    )
    bf16_layers: int | None = key(
        None, "with precision=fp8, so many first layers stay in bf16; null is none, or with init a third", least=0
    )
    activation_checkpointing: bool = key(False, "run each layer twice, to save most of the activations' memory")
    micro_batch_tokens: int | None = key(
        None, "most tokens in a forward pass; null is tuned, or sized to the GPU", least=1
    )
    peak_tflops: float | None = key(None, "one device's peak, for MFU; null looks it up or measures it", least=1e-6)
    log_every: int = key(10, "steps between rows of metrics", least=1)
    profile_steps: int = key(0, "write a torch.profiler trace of this many steps to out/trace.json", least=0)
    hang_seconds: float = key(600.0, "end the job when a rank makes no progress for this long", least=1, most=1500)
    health: HealthSettings = field(default_factory=HealthSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    tensorboard: bool = key(False, "also write the metrics as event files, in out/tensorboard")
    allow_pickle: bool | None = key(None, f"{ALLOW_PICKLE}; null does if the run did")


@dataclass
class PretrainSettings(TrainSettings):
    data: str = key(REQUIRED, "a folder or URL written by `bertforge preprocess`")
    cache: CacheSettings = field(default_factory=CacheSettings)
    init: str | None = key(None, "start from this run, checkpoint, Hugging Face folder or Hub name")
    resume_from: str | None = key(None, "branch off this checkpoint or run, keeping its step and optimizer state")
    dry_run: bool = key(False, "check the config, data and paths, print what the run would do and cost, and stop")
    gpu: str | None = key(None, "for a dry run's hours: a card such as h100 or a100, or doctor for its measurement")
    gpus: int | None = key(None, "for a dry run: how many GPUs, on all nodes; null is nproc, else one", least=1)
    model: ModelSettings = field(default_factory=ModelSettings)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    teacher: str | None = key(None, "for objective=distill: a run, Hugging Face folder or Hub name")
    steps: int | None = key(None, "optimizer steps (of the first phase, if there are two)", least=1)
    epochs: float | None = key(
        None, "instead of steps, passes over the shards, which hold dupe_factor copies", least=1e-9
    )
    tokens: float | None = key(None, "instead of steps, the tokens to train on in all phases, such as 20e9", least=1)
    gpu_hours: float | None = key(None, "instead of steps, the GPU-hours that the whole run may take", least=1e-9)
    batch_size: int = key(REQUIRED, "rows in a step, over all ranks", least=1, most=1 << 22)
    warmup: float = key(REQUIRED, "share of the steps over which the learning rate rises", least=0, most=1)
    decay_share: float = key(1.0, "the learning rate decays only over this last share of the steps", least=1e-9, most=1)
    decay_steps: int | None = key(None, "instead of decay_share, a number of steps", least=1)
    decay_in: str = key(
        "each_phase",
        "with last_phase the run decays only once, and keeps the checkpoint from before that",
        choices=("each_phase", "last_phase"),
    )
    short_rows: ShortRowSettings = field(default_factory=ShortRowSettings)
    fresh_masks: bool = key(False, "draw new masks each time a row is used, instead of taking the shards' own")
    masking: str | None = key(None, "draw fresh masks of this kind; null keeps the shards' kind", choices=MASKINGS)
    mask_rate: float | None = key(None, "draw fresh masks on this share of the tokens", least=0.001, most=1)
    mask_rate_end: float | None = key(
        None, "the mask rate moves to this in phase 1, and then stays; null keeps it fixed", least=0.001, most=1
    )
    by_size: list[str] = key(
        [], "keys that follow the model's width past 256; one that you set leaves this list", choices=_BY_SIZE
    )
    pair_loss_weight: float = key(1.0, "the pair loss counts this much beside the masked-LM loss", least=0)
    phase2: SecondPhaseSettings = field(default_factory=SecondPhaseSettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    probe: ProbeSettings = field(default_factory=ProbeSettings)


@dataclass
class FinetuneSettings(TrainSettings, TaskSettings):
    init: str = key(REQUIRED, "the model to tune: a finished run, a checkpoint, a Hugging Face folder or a Hub name")
    dev: str | None = key(None, "the file to score on; null is the dev file in data, or examples held out")
    test: str | None = key(None, "a labelled file that is scored once, by the finished model")
    dev_share: float = key(0.1, "share of the examples to hold out if there is no dev file", least=1e-6, most=0.5)
    group: str | None = key(None, "hold out whole groups: the rows that agree in this column")
    head: str = key("linear", "the output layer; cnn is convolutions over the tokens", choices=("linear", "cnn"))
    freeze: bool = key(False, "train only the head, on the frozen model's features")
    epochs: float | None = key(None, "passes over the examples; null is 4 for tiny and mini, 3 for base", least=1e-9)
    steps: int | None = key(None, "instead of epochs, optimizer steps", least=1)
    batch_size: int | None = key(None, "examples or windows a step, over all ranks; null is 32", least=1)
    warmup: float = key(0.1, "share of the steps over which the learning rate rises", least=0, most=1)
    dropout: float | None = key(None, _DROPOUT, least=0, most=0.99)
    select: str = key("last", "which epoch's model to keep; best goes by the dev score", choices=("last", "best"))
    seeds: int = key(1, "train this many times, from seed on, and report the mean and spread", least=1, most=100)
    optimizer: FinetuneOptimizerSettings = field(default_factory=FinetuneOptimizerSettings)
    checkpoint: FinetuneCheckpointSettings = field(default_factory=FinetuneCheckpointSettings)


@dataclass
class ExportSettings:
    checkpoint: str = key(REQUIRED, "a checkpoint's folder, or a run's for its latest one")
    out: str = key(REQUIRED, "the Hugging Face folder to write")


@dataclass
class SyncSettings:
    run: str = key(REQUIRED, "the run's folder; the word run= may be left out")
    wandb: WandbSettings = field(default_factory=WandbSettings)


@dataclass
class ReportSettings:
    runs: list[str] = key([REQUIRED], "runs, or folders of runs; they may also be given as plain words")
    out: str | None = key(None, "the page to write; null is report.html in the first run")
    axis: str = key("step", "what the curves are drawn against", choices=("step", "tokens", "gpu_hours"))
