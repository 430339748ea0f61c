import numpy as np
import pytest

from bertforge.train.distributed.shared_scales import Fp8Losses
from bertforge.train.monitor.health import Health

CAST = 10**6


def warnings_of(shares, kind, caplog):
    """The second matrix's gradient loses these shares, one a step. The first's input always loses most values."""
    health = Health()
    for step, share in enumerate(shares, 1):
        counts = np.zeros((2, 3, 3))
        counts[..., 2], counts[0, 0, 1], counts[1, 2, kind] = CAST, 0.6 * CAST, share * CAST
        health.note_fp8(step, Fp8Losses(["first", "second"], counts))
    return [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize(("kind", "word", "share"), [(0, "saturated", 0.01), (1, "underflowed", 0.3)])
def test_a_rise_in_one_operand_is_named_once(kind, word, share, caplog):
    (warning,) = warnings_of([0] * 10 + [share] * 50, kind, caplog)
    assert warning.startswith(f"step 11: in FP8, {share:.1%} of the gradient of second {word}, up from 0.0%")


def test_a_rise_over_hundreds_of_steps_is_noticed_too(caplog):
    assert len(warnings_of(np.linspace(0, 0.35, 300), 1, caplog)) == 1


def test_a_steady_level_noise_and_a_slow_drift_are_not(caplog):
    assert not warnings_of(np.linspace(0.05, 0.4, 3000) + np.random.default_rng(0).normal(0, 0.01, 3000), 1, caplog)


def test_the_logged_shares_are_of_all_values():
    counts = np.array([[[1, 10, 100], [0, 0, 0], [3, 0, 300]]])
    assert Fp8Losses(["one"], counts).metrics == {"fp8_saturated": 0.01, "fp8_underflowed": 0.025}
