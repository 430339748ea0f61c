"""What the benchmarks of preprocessing share."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from bertforge.preprocessing.corpus.sources import CorpusFile
from bertforge.preprocessing.readers.documents import Document
from bertforge.preprocessing.readers.formats import cut_file, parse_section


def documents_in_files(files: Iterable[CorpusFile]) -> Iterator[Document]:
    for file in files:
        for section in cut_file(file.path, file.options):
            yield from parse_section(section, file.options)


def peak_memory(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
