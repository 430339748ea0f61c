"""The keys of `fill-mask`."""

from dataclasses import dataclass

from bertforge.files.keys import REQUIRED, key


@dataclass
class FillMaskSettings:
    init: str = key(REQUIRED, "a finished run, a checkpoint, a Hugging Face folder or a Hub name")
    text: str | None = key(None, "a text with one [MASK] or more")
    input: str | None = key(None, "instead of text, a file with one such text a line")
    top: int = key(5, "candidates to show for each mask", least=1)
    device: str = key("auto", "auto takes a GPU if there is one", choices=("auto", "cuda", "cpu"))
    kernels: str = key("auto", "auto is Triton on a GPU and PyTorch on a CPU", choices=("auto", "triton", "torch"))
