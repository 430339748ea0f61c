"""`bertforge vocab`: Beam workers sample the corpus, then `tokenizers` trains on the sample."""

import logging
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.files.hub import ModelSource
from bertforge.files.processes import usable_cores
from bertforge.files.text import is_compressed
from bertforge.preprocessing import corpus
from bertforge.preprocessing.beam_stage import run_stage
from bertforge.preprocessing.settings import VocabSettings
from bertforge.preprocessing.tokenizer import load_tokenizer
from bertforge.preprocessing.vocabulary import train_wordpiece

log = logging.getLogger(__name__)

_USUAL_COMPRESSION = 3


@dataclass
class _Sample:
    path: Path
    characters: Counter[str]
    kinds: Counter[str]


def _sample(spans: list[corpus.Span], settings: VocabSettings, share: float, scratch: Path) -> _Sample:
    sample = _Sample(scratch / f"sample-{spans[0].file_index}-{spans[0].start}.txt", Counter(), Counter())
    with sample.path.open("wb") as file:
        for span in spans:
            for document in corpus.read_span(span, settings, sample.kinds):
                text = "\n".join([*document, ""]).encode()
                if zlib.crc32(text) < share * 2**32:  # by content, so that workers do not matter
                    file.write(text)
    with sample.path.open(encoding="utf-8") as written:
        while block := written.read(1 << 22):
            counts = np.bincount(np.frombuffer(block.encode("utf-32-le"), np.uint32))
            sample.characters.update({chr(code): int(counts[code]) for code in np.flatnonzero(counts)})
    return sample


def _texts(samples: list[_Sample]) -> Iterator[list[str]]:
    for sample in samples:
        with sample.path.open(encoding="utf-8") as file:
            while lines := file.readlines(1 << 20):
                yield lines


def run(settings: VocabSettings) -> None:
    out = Path(settings.out).expanduser()
    finished = (out / "tokenizer_config.json").is_file()
    if not finished:
        outputs.require_empty(out)
    files = corpus.find_files(settings)
    text_bytes = sum(file.stat().st_size * (_USUAL_COMPRESSION if is_compressed(file) else 1) for file in files)
    workers = settings.workers or usable_cores()

    out.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".vocab-", dir=out.resolve().parent) as folder:
        work = partial(_sample, settings=settings, share=settings.sample_mb * 1e6 / text_bytes, scratch=Path(folder))
        samples = run_stage("sample", work, corpus.divide(files, workers), workers, Path(folder))
        corpus.report_kinds(sum((sample.kinds for sample in samples), Counter()))
        characters = sum((sample.characters for sample in samples), Counter())
        if not characters:
            raise corpus.no_text_error(settings)
        log.info("training WordPiece on %s characters", f"{characters.total():,}")
        tokenizer = train_wordpiece(_texts(samples), characters, settings.size, settings.lowercase)

    if len(tokenizer) < settings.size:
        log.warning("the corpus gives only %d pieces, not size=%d", len(tokenizer), settings.size)
    if not finished:
        with outputs.new_folder(out) as temporary:
            tokenizer.save(temporary)
        log.info("wrote a vocabulary of %d pieces to %s", len(tokenizer), out)
    elif load_tokenizer(ModelSource(str(out), "out")).fingerprint == tokenizer.fingerprint:
        log.info("%s already holds this vocabulary", out)
    else:
        raise UserError(f"out={out} holds a different vocabulary (other text, size or casing). Choose another out.")
