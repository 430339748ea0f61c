"""`bertforge export`: a checkpoint to a Hugging Face folder."""

import logging
import shutil
from pathlib import Path

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.text import read_json
from bertforge.model import huggingface
from bertforge.preprocessing.tokenizer import load_tokenizer
from bertforge.train import checkpoints
from bertforge.train.settings import ExportSettings

log = logging.getLogger(__name__)


def export_checkpoint(checkpoint: Path, out: Path) -> None:
    with outputs.new_folder(out) as temporary:
        for name in (huggingface.CONFIG, huggingface.WEIGHTS):
            shutil.copyfile(checkpoint / name, temporary / name)
        # Later positions are untrained, so the tokenizer should warn of, or truncate, longer texts.
        longest = read_json(checkpoint / checkpoints.STATE)["longest_trained"]
        load_tokenizer(ModelSource(str(checkpoint), "checkpoint")).save(temporary, longest)
    log.info("wrote the model to %s", out)


def run(settings: ExportSettings) -> None:
    given, out = Path(settings.checkpoint).expanduser(), Path(settings.out).expanduser()
    outputs.require_empty(out)
    if (given / checkpoints.STATE).exists():
        if damage := checkpoints.find_damage(given):
            raise UserError(f"{damage}. Export an earlier checkpoint.")
        export_checkpoint(given, out)
    elif latest := checkpoints.latest_sound(given / "checkpoints") or checkpoints.latest_sound(given):
        export_checkpoint(latest, out)
    else:
        raise UserError(f"checkpoint={given} holds no checkpoint. Name a run's folder, or one in its checkpoints/.")
