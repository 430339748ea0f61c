"""A model or tokenizer, given as a folder or as a Hugging Face Hub name."""

import re
from dataclasses import dataclass
from pathlib import Path

from bertforge.files.errors import UserError


@dataclass(frozen=True)
class ModelSource:
    """`setting` is the key that the user gave `name` under, for messages."""

    name: str
    setting: str

    def __str__(self) -> str:
        return f"{self.setting}={self.name}"

    def find(self, filename: str) -> Path | None:
        """The file's local path, after a download if need be; None if the source has no such file."""
        local = Path(self.name).expanduser()
        if local.is_dir():
            # A run's folder stands for the model that it ended with.
            return next((path for path in (local / filename, local / "model" / filename) if path.is_file()), None)
        if local.is_file():
            if local.name not in ("vocab.txt", "tokenizer.json"):
                raise UserError(f"{self} is a file. Name the folder that holds it.")
            return ModelSource(str(local.parent), self.setting).find(filename)
        if (local.parent != Path() and local.parent.is_dir()) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.name):
            raise UserError(f"{self}: no such folder. Name a folder or a Hugging Face Hub model.")
        return self._download(filename)

    def _download(self, filename: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename))
        except (OSError, errors.EntryNotFoundError, errors.HFValidationError):
            # Offline, or behind a mirror, a missing file and a missing model look alike. Every model has a config.
            if filename != "config.json" and self._download("config.json"):
                return None
            raise UserError(
                f"{self} is not a folder here, and could not be fetched from the Hugging Face Hub. "
                "Check the name; on a machine with no internet, download it first and name the folder."
            ) from None
