"""Noticing that FP8 has begun to lose values. Each operand is compared with its own past.

There is no one level that is too high: most of GELU's outputs are all but zero, and underflow without harm.
"""

import logging

import numpy as np

from bertforge.kernels.fp8.scales import FORMATS
from bertforge.train.distributed.shared_scales import Fp8Losses

log = logging.getLogger(__name__)

# How far a share may rise. A thousandth is one outlier feature of BERT-Large, clipped in every token.
MARGINS = {"saturated": 0.001, "underflowed": 0.2}
_SMOOTHING = 0.998


def note_fp8_losses(step: int, losses: Fp8Losses, usual_shares: list[float]) -> list[float]:
    """Returns the usual shares from now on. One that was warned of becomes the usual, so that it is said once."""
    shares = losses.shares
    is_known = len(usual_shares) == shares.size  # not at the start, nor after a resume with other bf16_layers
    usual = np.reshape(usual_shares, shares.shape) if is_known else shares
    rises = (shares - usual) / list(MARGINS.values())
    if rises.max() <= 1:
        return (_SMOOTHING * usual + (1 - _SMOOTHING) * shares).ravel().tolist()
    matrix, operand, kind = worst = np.unravel_index(rises.argmax(), rises.shape)
    log.warning(
        f"step {step}: in FP8, {shares[worst]:.1%} of the {list(FORMATS)[operand]} of {losses.names[matrix]} "
        f"{list(MARGINS)[kind]}, up from {usual[worst]:.1%}. If this recurs or the loss rises, resume with "
        "precision=bf16. See docs/guides/fp8.md"
    )
    return np.maximum(usual, shares).ravel().tolist()
