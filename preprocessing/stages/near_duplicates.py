"""The stages of `dedup=near`, between tokenizing and the choice of splits: sketch, match and screen."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bertforge.files import stores
from bertforge.files.errors import UserError
from bertforge.files.stores import Location
from bertforge.preprocessing.corpus.counts import TokenBlock
from bertforge.preprocessing.corpus.sources import Corpus
from bertforge.preprocessing.corpus.splits import TRAIN, Clusters, drop_duplicates, validation_candidates
from bertforge.preprocessing.duplicates import matching, screening, sketching
from bertforge.preprocessing.duplicates.clusters import first_documents, resemblance
from bertforge.preprocessing.duplicates.shingles import spelling_table
from bertforge.preprocessing.duplicates.sketching import Sketched
from bertforge.preprocessing.settings import PreprocessSettings
from bertforge.preprocessing.tokenizer.encoding import Tokenizer

MOST_DOCUMENTS = 2**32 - 1


@dataclass(frozen=True)
class NearSearch:
    """Each stage's plan of (size, item), and its work. All state is in scratch, so a resumed job plans the same."""

    blocks: list[TokenBlock]
    corpus: Corpus
    tokenizer: Tokenizer
    settings: PreprocessSettings
    scratch: Location
    workers: int

    @property
    def _folder(self) -> Location:
        return self.scratch / "near"

    @property
    def _answer(self) -> Location:
        """Once it is written, the folder goes and there is nothing left to plan."""
        return self.scratch / "near-clusters"

    @property
    def _documents(self) -> int:
        return sum(len(block.lengths) for block in self.blocks)

    def plan_sketches(self) -> list[tuple[int, sketching.SketchItem]]:
        if self._documents > MOST_DOCUMENTS:
            raise UserError(f"dedup=near takes at most {MOST_DOCUMENTS:,} documents. Divide the corpus among jobs.")
        if stores.exists(self._answer):
            return []
        return sketching.plan_sketches(self.blocks, self.settings.near, self.workers, self._folder)

    @property
    def sketch(self) -> Callable[[sketching.SketchItem], Sketched]:
        near, spellings = self.settings.near, spelling_table(self.tokenizer)
        buckets = sketching.bucket_count(self._documents, near)
        return partial(sketching.sketch, spellings=spellings, near=near, buckets=buckets, folder=self._folder)

    def plan_matches(self, sketched: list[Sketched]) -> list[tuple[int, matching.Bucket]]:
        return [] if stores.exists(self._answer) else matching.plan_matches(sketched)

    @property
    def match(self) -> Callable[[matching.Bucket], int]:
        return partial(matching.match, threshold=self.settings.near.threshold, folder=self._folder)

    def plan_screening(self, sketched: list[Sketched], matched: list[int]) -> list[tuple[int, screening.ScreenItem]]:
        if stores.exists(self._answer):
            return []
        firsts = first_documents(sketched, matched, self.settings.near.threshold, self._folder)
        table, hashes = drop_duplicates(self.blocks, self.corpus, self.settings, firsts)
        candidates = validation_candidates(table, hashes, self.corpus, self.settings)
        self._write(self._folder / "clusters", Clusters(firsts, candidates))
        return screening.plan_screening(sketched, candidates, table.chosen(TRAIN), self.workers, self._folder)

    @property
    def screen(self) -> Callable[[screening.ScreenItem], np.ndarray]:
        least_similarity = resemblance(self.settings.near.threshold)
        return partial(screening.screen, least_similarity=least_similarity, folder=self._folder)

    def clusters(self, flagged: list[np.ndarray]) -> Clusters:
        if stores.exists(self._answer):
            clusters = self._read(self._answer)
        else:
            firsts, candidates = self._read(self._folder / "clusters")
            clusters = Clusters(firsts, np.setdiff1d(candidates, np.concatenate([candidates[:0], *flagged])))
            self._write(self._answer, clusters)
        stores.remove_tree(self._folder)
        return clusters

    @staticmethod
    def _write(path: Location, clusters: Clusters) -> None:
        with stores.writing(path) as file:
            for documents in clusters:
                file.write(documents.astype(np.uint32, copy=False).view(np.uint8).data)

    def _read(self, path: Location) -> Clusters:
        return Clusters(*np.split(np.frombuffer(stores.read_bytes(path), np.uint32), [self._documents]))
