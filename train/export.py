"""`bertforge export`: a checkpoint to a Hugging Face folder."""

import logging
import shutil
from pathlib import Path

from bertforge.files import outputs
from bertforge.files.hub import ModelSource
from bertforge.model import huggingface
from bertforge.preprocessing.tokenizer_files import load_tokenizer
from bertforge.train import checkpoints
from bertforge.train.model_card import model_card
from bertforge.train.settings import ExportSettings

log = logging.getLogger(__name__)


def export_checkpoint(checkpoint: Path, out: Path) -> None:
    source, state = ModelSource(str(checkpoint), "checkpoint"), checkpoints.read_state(checkpoint)
    tokenizer = load_tokenizer(source)
    with outputs.new_folder(out) as temporary:
        for name in (huggingface.CONFIG, huggingface.WEIGHTS):
            shutil.copyfile(checkpoint / name, temporary / name)
        tokenizer.save(temporary, state["longest_trained"])
        card = model_card(huggingface.read_config(source), tokenizer.normalization["do_lower_case"], state)
        outputs.write_text(temporary / "README.md", card)
    log.info("wrote the model to %s", out)


def run(settings: ExportSettings) -> None:
    out = Path(settings.out).expanduser()
    outputs.require_empty(out)
    export_checkpoint(checkpoints.find_checkpoint(settings.checkpoint, "checkpoint"), out)
