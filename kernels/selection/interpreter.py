"""Running the Triton kernels on a CPU, in Triton's interpreter."""

import os
import sys
from typing import Any

from bertforge.files.errors import UserError


def enable_interpreter() -> None:
    """Triton reads the switch while it is imported, so this must come before anything that imports it (DeepSpeed)."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("kernels=triton on a CPU needs TRITON_INTERPRET=1 to be set before triton is imported.")
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    if triton.__version__.startswith("3.6."):
        _allow_runtime_loop_bounds()


def _allow_runtime_loop_bounds() -> None:
    """Triton 3.6 calls int() on a one-element array, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    stock = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: scalar.handle.data.item())

    interpreter._patch_lang_tensor = mended
