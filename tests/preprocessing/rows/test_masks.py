import numpy as np
import pytest

from bertforge.files.hub import ModelSource
from bertforge.preprocessing.rows import masks
from bertforge.preprocessing.rows.masks import Masking, masked_columns
from bertforge.preprocessing.tokenizer.loading import load_tokenizer


@pytest.fixture(scope="module")
def tokenizer(vocab):
    return load_tokenizer(ModelSource(str(vocab), "tokenizer"))


@pytest.mark.parametrize("rate", [0.15, 0.4, 1.0])
@pytest.mark.parametrize("unit", ["token", "whole_word", "span"])
def test_masks_keep_their_rate_and_their_units_whatever_rows_lie_beside(unit, rate, tokenizer, monkeypatch):
    monkeypatch.setattr(masks, "_TOKENS_AT_ONCE", 1 << 15 if rate == 0.4 else 1 << 20)  # in parts, or at once
    rng = np.random.default_rng(0)
    lengths = rng.integers(60, 128, 3000)
    offsets = np.append(0, np.cumsum(lengths))
    ids = rng.choice(tokenizer.ordinary_ids, offsets[-1])
    ids[offsets[:-1]], ids[offsets[1:] - 1], ids[offsets[:-1] + 20] = tokenizer.cls, tokenizer.sep, tokenizer.sep
    ordinary = tokenizer.is_ordinary[ids]
    word_starts = (rng.random(len(ids)) < 0.7) | ~ordinary | ~np.roll(ordinary, 1)
    noise = rng.integers(0, 1 << 32, len(ids), np.uint32)
    columns = masked_columns(ids, word_starts, lengths, noise, Masking(unit, rate), tokenizer)

    in_rows = columns["masked_positions"]
    positions = in_rows.values.to_numpy() + np.repeat(offsets[:-1], in_rows.value_lengths())
    chosen, shown = np.isin(np.arange(len(ids)), positions), columns["input_ids"].values.to_numpy()
    assert (np.diff(positions) > 0).all() and ordinary[positions].all() and (shown == ids)[~chosen].all()
    assert np.array_equal(columns["masked_ids"].values, ids[positions])
    assert chosen.sum() / ordinary.sum() == pytest.approx(rate, abs=0.004)
    shares = [np.mean(shown[chosen] == tokenizer.mask), np.mean(shown[chosen] == ids[chosen])]
    assert shares == pytest.approx([0.8, 0.1], abs=0.015)
    cuts_a_word = (chosen != np.roll(chosen, 1)) & ~word_starts
    assert cuts_a_word.any() == (unit == "token" and rate < 1)
    if rate == 0.15:
        words_a_run = (chosen & word_starts).sum() / (chosen & ~np.roll(chosen, 1)).sum()
        assert (3.5 < words_a_run < 6) if unit == "span" else words_a_run < 1.3

    own = slice(offsets[7], offsets[8])
    alone = masked_columns(ids[own], word_starts[own], lengths[7:8], noise[own], Masking(unit, rate), tokenizer)
    assert all(alone[name][0] == columns[name][7] for name in columns)
