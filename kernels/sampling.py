"""Drawing a token from each row of logits, as a function of that row's own seed.

It takes the largest of logits plus Gumbel noise. Unlike a search in cumulative sums, that hardly ever changes with the
rounding of the logits, which differs with the number of ranks. It draws a block of 64 tokens and then a token within
it, which gives the same distribution from a sixtieth of the noise.
"""

import torch
from torch import Tensor

BLOCK = 64
_UNIFORM_BITS = 23  # so that neither 0 nor 1 comes up in fp32
# SplitMix64's constants, as signed numbers.
_INCREMENT, _FIRST_FACTOR, _SECOND_FACTOR = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def _shifted(bits: Tensor, count: int) -> Tensor:
    """To the right, and filled with zeros where `>>` would repeat the sign."""
    return (bits >> count) & ((1 << (64 - count)) - 1)


def _gumbel_noise(seeds: Tensor, count: int) -> Tensor:
    """[rows] -> [rows, count]"""
    bits = seeds[:, None] + _INCREMENT * torch.arange(1, count + 1, device=seeds.device)
    bits = (bits ^ _shifted(bits, 30)) * _FIRST_FACTOR
    bits = (bits ^ _shifted(bits, 27)) * _SECOND_FACTOR
    uniform = (_shifted(bits, 64 - _UNIFORM_BITS).float() + 0.5) / 2**_UNIFORM_BITS
    return -(-uniform.log()).log()


@torch.no_grad()
def sample(logits: Tensor, seeds: Tensor, temperature: float = 1.0) -> Tensor:
    """[rows, a multiple of BLOCK], and int64 [rows] -> [rows]"""
    rows, count = len(logits), logits.shape[1] // BLOCK
    blocks = logits.float().view(rows, count, BLOCK)
    if temperature != 1:
        blocks = blocks / temperature
    for_blocks, for_tokens = _gumbel_noise(seeds, count + BLOCK).split([count, BLOCK], 1)
    block = (blocks.logsumexp(2) + for_blocks).argmax(1)
    within = blocks[torch.arange(rows, device=logits.device), block]
    return block * BLOCK + (within + for_tokens).argmax(1)
