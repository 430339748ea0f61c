"""`pretrain`'s own code in this process, less the saves and the export, whose gigabytes would eat a short loan."""

from collections.abc import Callable
from typing import Any
from unittest.mock import DEFAULT, patch

from benchmarks.plans import plan_of
from bertforge.model import huggingface
from bertforge.train import trainer
from bertforge.train.checkpoint.saver import Saver
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.run_folder import RunFolder

_QUIET = ("log_every=1", "checkpoint.every=0", "wandb.mode=disabled")


def no_save(*_: object, **__: object) -> None:
    pass


def unsaved_run(arguments: list[str], folder: RunFolder, ranks: Ranks, save: Callable[..., None] = no_save) -> None:
    """`save` stands in for `Saver.save`."""
    build_model = huggingface.build_model

    def build_on_the_device(*given: Any) -> huggingface.Model:
        with ranks.device:  # a CPU takes seconds to draw BERT-Large's weights
            return build_model(*given)

    with (
        patch.object(trainer, "build_model", build_on_the_device),
        patch.multiple(Saver, trial_save=DEFAULT, save=save),
        patch.object(trainer, "export_checkpoint"),
    ):
        trainer.train(plan_of(*arguments, *_QUIET, f"device={ranks.device.type}"), folder, ranks)
