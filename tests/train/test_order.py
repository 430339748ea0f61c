import numpy as np
import pytest

from benchmarks.rows import Rows
from bertforge.preprocessing.ragged import offsets_of
from bertforge.train.order import rows_at, share_out


@pytest.mark.parametrize("rows", [1, 7, 1024, 1025, 5000])
def test_each_epoch_holds_each_row_once_in_a_new_order(rows):
    first, second = rows_at(rows, 3, 0, 2 * rows).reshape(2, rows)
    assert sorted(first) == sorted(second) == list(range(rows))
    assert rows == 1 or (first.tolist() != second.tolist() and first.tolist() != rows_at(rows, 4, 0, rows).tolist())


@pytest.mark.parametrize("seed", range(10))
def test_any_place_is_reached_by_a_seek(seed):
    rows, start, count = np.random.default_rng(seed).integers(1, 6000, 3).tolist()
    assert rows_at(rows, seed, start, count).tolist() == rows_at(rows, seed, 0, start + count)[start:].tolist()


@pytest.mark.parametrize(("batch", "seq_len"), [(65536, 128), (32768, 512)])
@pytest.mark.parametrize("ranks", [16, 256])
def test_at_the_large_recipes_sizes_ranks_differ_by_under_2_percent(batch, seq_len, ranks):
    lengths = Rows.random(batch, seq_len, 10).lengths
    tokens = np.diff(offsets_of(lengths)[share_out(lengths, ranks, 32768)]).sum(1)
    assert tokens.max() < 1.02 * tokens.min()


@pytest.mark.parametrize("seed", range(200))
def test_micro_batches_cover_the_batch_once_and_keep_their_limit(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 129, rng.choice([1, 3, 40, 700]))
    ranks, limit = int(rng.integers(1, 9)), int(rng.choice([128, 130, 500, 10**6]))
    cuts = share_out(lengths, ranks, limit)
    assert len(cuts) == ranks and cuts.shape[1] >= 2
    assert [cuts[0, 0], *cuts[:-1, -1], cuts[-1, -1]] == [0, *cuts[1:, 0], len(lengths)]
    tokens = np.diff(offsets_of(lengths)[cuts])
    assert tokens.min() >= 0 and tokens.max() <= limit
    assert np.ptp(tokens.sum(1)) <= 2 * lengths.max()
