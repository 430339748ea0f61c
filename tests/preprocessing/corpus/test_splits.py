from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from bertforge.preprocessing.corpus import splits
from bertforge.preprocessing.hashing import hash64
from bertforge.preprocessing.settings import PreprocessSettings


def plain_splits(files, lengths, hashes, settings):
    """One document at a time. File N is in source N % 2."""
    found = [
        splits.DUPLICATE if settings.dedup and one in hashes[:at] else splits.TRAIN for at, one in enumerate(hashes)
    ]
    kept = [at for at, split in enumerate(found) if split == splits.TRAIN]
    held_out = []
    for source in range(2):
        own = [at for at in kept if files[at] % 2 == source]
        room = budget = settings.validation_share * sum(lengths[at] for at in own)
        for at in sorted(own, key=lambda at: hash64(settings.seed, hashes[at])[0]):
            if 2 <= lengths[at] <= budget / 2 and (room := room - lengths[at]) >= 0:
                held_out.append(at)
    elsewhere = Counter(hashes[at] for at in kept) - Counter(hashes[at] for at in held_out)
    return [
        splits.VALIDATION if at in held_out and hashes[at] not in elsewhere else one for at, one in enumerate(found)
    ]


@pytest.mark.parametrize("dedup", [True, False])
@pytest.mark.parametrize("at_once", [7, 100, 1000])
def test_splits_and_ids_do_not_depend_on_the_parts_that_are_sorted(dedup, at_once, monkeypatch):
    monkeypatch.setattr(splits, "_SORTED_AT_ONCE", at_once)
    rng = np.random.default_rng(at_once)
    files, hashes = np.sort(rng.integers(0, 5, 400)), hash64(rng.integers(0, 500, 400))
    lengths = (hashes % 97 + 1).astype(np.int64)
    cuts = [np.split(column, [3, 3, 50, 51, 300]) for column in (files, lengths, hashes)]
    blocks = [SimpleNamespace(file_indexes=a, lengths=b, hashes=c) for a, b, c in zip(*cuts, strict=True)]
    corpus = SimpleNamespace(files=[SimpleNamespace(source=n % 2) for n in range(5)], source_names="ab", weights=None)
    settings = PreprocessSettings(dedup=dedup, pairs="nsp", validation_share=0.1)

    table = splits.assign_documents(blocks, corpus, settings)
    files, hashes = files.tolist(), hashes.tolist()
    assert (
        table.splits.tolist() == plain_splits(files, lengths, hashes, settings) and table.count(splits.VALIDATION) > 9
    )
    assert table.ids.tolist() == [file << 40 | at - files.index(file) for at, file in enumerate(files)]
    assert table.originals.tolist() == [hashes.index(one) if dedup else at for at, one in enumerate(hashes)]
