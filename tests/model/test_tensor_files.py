import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from bertforge.model.tensor_files import InParts, write_tensors


@pytest.mark.parametrize("seed", range(8))
def test_the_file_is_the_librarys_byte_for_byte_and_the_checksum_is_its_own(seed, tmp_path):
    rng = np.random.default_rng(seed)
    names = [f"bert.layer.{number}.{'w' * seed}" for number in rng.permutation(12)]
    whole = {name: torch.randn(*rng.integers(1, 9, rng.integers(1, 3)).tolist()) for name in names}
    given = whole | {name: InParts(tuple(whole[name].shape), list(whole[name].view(-1).split(3))) for name in names[:6]}
    save_file(whole, tmp_path / "theirs", metadata={"format": "pt"})
    checksum = write_tensors(tmp_path / "ours", given)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    assert checksum == zlib.crc32((tmp_path / "theirs").read_bytes())
