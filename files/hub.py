"""A model or tokenizer, given as a folder, on a disk or in a store, or as a Hugging Face Hub name.

A file counts as missing only if the Hub has said so, now or when the cache was filled. To take a failed download for a
missing file would silently change the model: without its tokenizer_config.json, it may have another casing.
"""

import atexit
import logging
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bertforge.files import stores
from bertforge.files.errors import UserError

log = logging.getLogger(__name__)

_VOCABULARIES = ("vocab.txt", "tokenizer.json")  # which may be named in place of their folder
_CONFIG = "config.json"  # every model has one
# A cache that the first release filled has no word on these, and the jobs that rely on it must still run.
_NOT_ALWAYS_CACHED = ("adapter_config.json", "special_tokens_map.json", "added_tokens.json", "modules.json")


def _is_hub_name(name: str) -> bool:
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _cause_and_remedy(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and the command is offline. Run it once with a network, or name a folder."
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated. Ask for access on its page, and run `hf auth login`."
    if (status := _status(error)) in (401, 403, 404):
        return f"the model is unknown or private (HTTP {status}). Check the name, or run `hf auth login`."
    if status:
        return f"the server answered HTTP {status}. Try again later."
    if isinstance(error, OSError) and error.errno:
        cache = constants.HF_HUB_CACHE
        return f"the cache {cache} cannot be written ({error.strerror}). Free some space, or set HF_HUB_CACHE."
    cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return f"{cause}. Check the network and any proxy, or download the model elsewhere and name its folder."


@dataclass(frozen=True)
class ModelSource:
    """`setting` is the key that the user gave `name` under, for messages."""

    name: str
    setting: str
    allow_pickle: bool = False  # whether its weights may be read from a pytorch_model.bin

    def __str__(self) -> str:
        return f"{self.setting}={self.name}"

    @property
    def is_folder(self) -> bool:
        """Rather than a Hub name."""
        return stores.is_url(self.name) or Path(self.name).expanduser().exists()

    def find(self, filename: str) -> Path | None:
        """The file's local path, after a download if need be; None if the source has no such file."""
        local = stores.locate(self.name, self.setting)
        if isinstance(local, stores.Url):
            return self._fetch(local, filename)
        if local.is_dir():
            # A run's folder stands for the model that it ended with.
            return next((path for path in (local / filename, local / "model" / filename) if path.is_file()), None)
        if local.is_file():
            if local.name not in _VOCABULARIES:
                raise UserError(f"{self} is a file. Name the folder that holds it.")
            return ModelSource(str(local.parent), self.setting).find(filename)
        if (local.parent != Path() and local.parent.is_dir()) or not _is_hub_name(self.name):
            raise UserError(f"{self}: no such folder. Name a folder or a Hugging Face Hub model.")
        return self._download(filename)

    def _fetch(self, folder: stores.Url, filename: str) -> Path | None:
        if folder.name in _VOCABULARIES and stores.exists(folder):
            folder = folder.parent
        if not (names := stores.names_in(folder)):
            if stores.exists(folder):
                raise UserError(f"{self} is a file. Name the folder that holds it.")
            raise UserError(f"{self}: no such folder. Name a folder or a Hugging Face Hub model.")
        for name in (filename, f"model/{filename}"):
            if name.partition("/")[0] in names and stores.exists(folder / name):
                copies = tempfile.mkdtemp(prefix="bertforge-")
                atexit.register(shutil.rmtree, copies, ignore_errors=True)
                stores.download(folder / name, copy := Path(copies, filename))
                return copy
        return None

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        failure: BaseException
        is_bare_404 = False
        try:
            return Path(hf_hub_download(self.name, filename))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:  # it could not even learn whether there is such a file
            failure = error.__cause__ or error
            is_bare_404 = _status(failure) == 404
        except Exception as error:  # the Hub's errors, its HTTP client's and the disk's have no other base in common
            failure = error

        # The library does not look in its cache after every kind of failure.
        cached = try_to_load_from_cache(self.name, filename)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None or self._is_known_to_lack(filename):
            return None
        # A mirror may answer a missing file and a missing model with the same bare 404.
        if is_bare_404 and self._is_served():
            self._remember_absence(filename)
            return None
        if filename in _NOT_ALWAYS_CACHED and not _status(failure) and not getattr(failure, "errno", None):
            log.warning("%s: the cache cannot say whether it has a %s, so it is taken to have none", self, filename)
            return None
        raise UserError(
            f"{self} is not a folder here, and its {filename} could not be fetched from the Hugging Face Hub: "
            f"{_cause_and_remedy(failure)}"
        )

    def _is_served(self) -> bool:
        """Whether the server has the model now, whatever the cache holds."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with suppress(Exception):
            return bool(get_hf_file_metadata(hf_hub_url(self.name, _CONFIG)))
        return False

    def _absence_mark(self, filename: str) -> Path | None:
        """Not among the library's own marks, which would make `transformers` take a mirror's word for the Hub's."""
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(self.name, _CONFIG)
        if not isinstance(config, str):
            return None
        snapshot = Path(config).parent
        return snapshot.parents[1] / ".not_on_mirror" / snapshot.name / filename

    def _remember_absence(self, filename: str) -> None:
        self._download(_CONFIG)  # which tells the cache the model's commit
        if mark := self._absence_mark(filename):
            with suppress(OSError):  # a cache that is shared may be read-only
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def _is_known_to_lack(self, filename: str) -> bool:
        from huggingface_hub import errors, get_cached_repo_tree

        try:  # `hf download` leaves a list of the model's files
            return all(file.path != filename for file in get_cached_repo_tree(self.name))
        except errors.CachedRepoTreeNotFoundError:
            mark = self._absence_mark(filename)
            return mark is not None and mark.exists()
