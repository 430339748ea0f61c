import numpy as np
import pytest

from bertforge.files import stores
from bertforge.preprocessing.dedup_settings import NearSettings, band_rows
from bertforge.preprocessing.duplicates import matching, minhash, sketching

PAIRS = 500


@pytest.mark.parametrize(("shared", "own"), [(0, 1), (1, 1), (6, 1), (34, 3), (170, 15), (200, 100), (1700, 150)])
def test_sets_of_any_size_agree_as_often_as_under_independent_permutations(shared, own):
    items = np.random.default_rng(0).integers(0, 2**64, (PAIRS, shared + 2 * own), np.uint64)
    counts, similarity = np.full(PAIRS, shared + own), shared / (shared + 2 * own)
    first, second = (minhash.signatures_of(part.ravel(), counts, 128) for part in (items[:, own:], items[:, :-own]))

    sketches = [minhash.sketches_of(one) for one in (first, second)]
    estimates = minhash.sketch_similarity(*sketches)
    assert estimates.mean() == pytest.approx(similarity, abs=0.006)
    assert estimates.std() < 1.1 * np.sqrt(similarity * (1 - similarity) / 128) + 0.007
    proposed = (minhash.band_keys(first, 14, 8) == minhash.band_keys(second, 14, 8)).any(axis=1)
    assert proposed.mean() == pytest.approx(1 - (1 - similarity**8) ** 14, abs=0.05)
    digests, pairs = minhash.digests_of(np.concatenate(sketches)), np.arange(PAIRS)
    assert minhash.are_similar(digests, pairs, PAIRS + pairs, similarity - 0.15).mean() > 0.98
    assert minhash.are_similar(digests, pairs, PAIRS + pairs, similarity + 0.15).mean() < 0.02


def test_the_default_bands_are_finewebs():
    assert (NearSettings().bands, band_rows(NearSettings())) == (14, 8)


def test_a_great_cluster_is_read_in_parts_and_compared_only_with_its_leaders(tmp_path, monkeypatch):
    bands = np.zeros(200_000, sketching.BAND)
    bands["document"] = np.arange(len(bands))
    bands["digest"][0] = 2**64 - 1  # it shares the key, and is like none of the others
    stores.write_bytes(sketching.bands_path(tmp_path, 0), bands.tobytes())
    compared, are_similar = [], minhash.are_similar
    monkeypatch.setattr(minhash, "are_similar", lambda *given: compared.append(len(given[1])) or are_similar(*given))
    monkeypatch.setattr(matching, "_BANDS_AT_ONCE", 10_000)

    ((_, bucket),) = matching.plan_matches([sketching.Sketched(0, len(bands), np.array([len(bands)]))])
    assert matching.match(bucket, 0.75, tmp_path) == len(bands) - 2
    assert set(np.fromfile(matching.links_path(tmp_path, 0), matching.LINK)["earlier"]) == {1}
    assert sum(compared) < 2.01 * len(bands) and max(compared) <= 10_002
