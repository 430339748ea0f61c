"""How much disk a job will need, and whether there is that much."""

import heapq
import itertools
import math
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from bertforge.files.errors import ResumableError, UserError
from bertforge.preprocessing.corpus.sources import Corpus, CorpusFile
from bertforge.preprocessing.execution.scratch import Scratch
from bertforge.preprocessing.filters.applying import apply_filters
from bertforge.preprocessing.filters.base import Filter
from bertforge.preprocessing.readers.formats import cut_file, parse_section
from bertforge.preprocessing.readers.sections import Section
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.tokenizer.encoding import Tokenizer, marked_dtype

_USUAL_TOKENS_A_BYTE = 0.25
_WORTH_SAMPLING = 1 << 23  # bytes of text
_SAMPLED_TOKENS, _SAMPLED_SECTIONS, _MOST_SAMPLED_FILES = 100_000, 8, 100
_ROW_FILL = 0.75


def _first_sections(files: list[CorpusFile]) -> Iterator[tuple[CorpusFile, Section]]:
    """Of the largest files, which hold the most text."""
    largest = heapq.nlargest(_MOST_SAMPLED_FILES, files, key=lambda file: file.text_size)
    for file in largest:
        with closing(cast(Any, cut_file(file.path, file.options))) as sections:
            for section in itertools.islice(sections, math.ceil(_SAMPLED_SECTIONS / len(largest))):
                yield file, section


def _tokens_a_byte(files: list[CorpusFile], tokenizer: Tokenizer, filters: Sequence[Filter]) -> float:
    """Most of a crawl or a MediaWiki dump is markup, and filters may drop most of the rest."""
    size = tokens = 0
    try:
        with closing(cast(Any, _first_sections(files))) as sections:
            for file, section in sections:
                size += len(section.text.encode()) or section.size
                documents = parse_section(section, file.options)
                kept = apply_filters(documents, filters, file.options.language).kept if filters else documents
                paragraphs = [paragraph for document in kept for paragraph in document]
                tokens += len(tokenizer.encode_corpus(paragraphs)[0]) if paragraphs else 0
                if tokens >= _SAMPLED_TOKENS or size >= _WORTH_SAMPLING:
                    break
    except ResumableError:
        raise
    except UserError:  # the workers report the corpus's first fault, which this may not be
        return _USUAL_TOKENS_A_BYTE
    return tokens / max(size, 1)


def estimate_tokens(corpus: Corpus, tokenizer: Tokenizer, filters: Sequence[Filter]) -> int:
    tokens = 0.0
    for source in range(len(corpus.source_names)):
        files, size = [file for file in corpus.files if file.source == source], corpus.text_size(source)
        tokens += size * (
            _tokens_a_byte(files, tokenizer, filters) if size >= _WORTH_SAMPLING else _USUAL_TOKENS_A_BYTE
        )
    return int(tokens)


def bytes_needed(tokens: int, settings: PreprocessSettings, tokenizer: Tokenizer) -> tuple[int, int]:
    """(shards, temporary files)"""
    width, marked_width = tokenizer.dtype().itemsize, marked_dtype(tokenizer)().itemsize
    rows = sum(tokens / (_ROW_FILL * (seq_len - 3)) for seq_len in settings.seq_len) * settings.dupe_factor
    copied = tokens * len(settings.seq_len) * settings.dupe_factor
    shards = copied * (width + 1 / 8 + settings.mask_rate * (2 + width)) + rows * (35 + 3 * width)
    return int(shards), int((copied + tokens) * marked_width + rows * 24)


def _held(folder: Path) -> int:
    return sum(os.path.getsize(Path(parent, name)) for parent, _, names in os.walk(folder) for name in names)


def check_disk(tokens: int, settings: PreprocessSettings, tokenizer: Tokenizer, scratch: Scratch) -> str:
    """Returns what to tell the user, unless it is an error."""
    shards, temporary = bytes_needed(tokens, settings, tokenizer)
    is_inside = str(scratch.work).startswith(f"{scratch.built}/")
    needed: Counter[int] = Counter()  # by file system; a store has no limit that we could see
    folders: list[tuple[Path, str]] = []
    if isinstance(scratch.built, Path):
        needed[scratch.built.stat().st_dev] += shards - _held(scratch.built)
        folders.append((scratch.built, f"out={settings.out}"))
    if isinstance(scratch.work, Path):
        needed[scratch.work.stat().st_dev] += temporary - (0 if is_inside else _held(scratch.work))
        folders.append((scratch.work, f"scratch={settings.scratch}"))
    for folder, setting in folders:
        need, free = needed[folder.stat().st_dev], shutil.disk_usage(folder).free
        if need > free and settings.check_disk:
            raise ResumableError(
                f"the job needs about {need / 1e9:.3g} GB more at {setting}, which has {free / 1e9:.3g} GB free. Free "
                "some, lower dupe_factor, put scratch= on another disk, or try anyway with check_disk=false."
            )
    return f"disk: about {shards / 1e9:.2g} GB for the shards and {temporary / 1e9:.2g} GB while the job runs"
