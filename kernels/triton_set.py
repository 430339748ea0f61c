"""The Triton kernels, joined to the matrix products around them, which stay with cuBLAS."""

from bertforge.kernels.add_norm.triton_op import add_norm
from bertforge.kernels.attention.triton_op import attend, rotary_attend
from bertforge.kernels.cross_entropy.triton_op import cross_entropy
from bertforge.kernels.fp8.product import Casts
from bertforge.kernels.fp8.triton_op import cast, transpose
from bertforge.kernels.geglu.triton_op import gated_expand
from bertforge.kernels.gelu.triton_op import expand
from bertforge.kernels.lamb.triton_op import lamb
from bertforge.kernels.layer_norm.triton_op import layer_norm, project_add_norm
from bertforge.kernels.sets import Kernels

TRITON = Kernels(
    "triton", attend, expand, project_add_norm, layer_norm, cross_entropy, lamb, rotary_attend, add_norm, gated_expand,
    Casts(cast, transpose),
)  # fmt: skip
