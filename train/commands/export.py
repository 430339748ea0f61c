"""`bertforge export`: a checkpoint to a Hugging Face folder."""

from pathlib import Path

from bertforge.files import outputs
from bertforge.train.checkpoint import checkpoints
from bertforge.train.checkpoint.export import export_checkpoint
from bertforge.train.settings import ExportSettings


def run(settings: ExportSettings) -> None:
    out = Path(settings.out).expanduser()
    outputs.require_empty(out)
    export_checkpoint(checkpoints.find_checkpoint(settings.checkpoint, "checkpoint"), out)
