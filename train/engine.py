"""The model and its optimizer under DeepSpeed ZeRO: accumulation, one update, and state by published name."""

import contextlib
import io
import logging
import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bertforge.files.errors import UserError
from bertforge.model.huggingface import Model
from bertforge.model.published import PublishedTensor, published_tensors
from bertforge.train.lamb import PartitionedLamb
from bertforge.train.muon import PartitionedMuon
from bertforge.train.partitions import Piece, flat_partitions, locate_pieces
from bertforge.train.ranks import Ranks
from bertforge.train.settings import OptimizerSettings

WEIGHTS = "weights"
MOMENTS = ("exp_avg", "exp_avg_sq")
FIRST_LOSS_SCALE_POWER = 16
_BUCKET_ELEMENTS = 50_000_000
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter")


def import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    with contextlib.redirect_stdout(io.StringIO()):
        import deepspeed
    logging.getLogger("DeepSpeed").disabled = True
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # about its calls
    # None of DeepSpeed's compiled ops is used, so it must not look for nvcc or spend minutes on building one.
    deepspeed.ops.__compatible_ops__ = {}
    return deepspeed


def _make_optimizer(
    model: Model, tensors: list[PublishedTensor], settings: OptimizerSettings, has_pairs: bool
) -> torch.optim.Optimizer:
    kinds: dict[tuple[bool, bool], dict[str, Tensor]] = {}
    for tensor in tensors:
        # With no pairs their heads get no gradient, and decay alone would shrink them to nothing.
        decays = len(tensor.shape) > 1 and (has_pairs or not tensor.is_for_pairs)
        own = kinds.setdefault((decays, settings.name == "muon" and tensor.is_layer_matrix), {})
        own[tensor.parameter] = model.get_parameter(tensor.parameter)
    groups: list[dict[str, Any]] = [
        {
            "params": list(own.values()),
            "weight_decay": settings.weight_decay * decays,
            "trust_ratio": decays,
            "muon": settings.muon_scale if muon else None,
        }
        for (decays, muon), own in kinds.items()
    ]
    betas = settings.betas[0], settings.betas[1]
    if settings.name == "lamb":
        return PartitionedLamb(groups, settings.lr, betas, settings.eps)
    adamw = PartitionedMuon if settings.name == "muon" else torch.optim.AdamW
    return adamw(groups, settings.lr, betas, settings.eps, fused=True)


def _deepspeed_config(model: Model, stage: int, dtype: torch.dtype, clip_norm: float) -> dict[str, Any]:
    sizes = [parameter.numel() for parameter in model.parameters()]
    bucket = max(*sizes, min(sum(sizes), _BUCKET_ELEMENTS))
    return {
        # Nominal: `accumulate` says where a step ends, and losses come weighted.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": clip_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "initial_scale_power": FIRST_LOSS_SCALE_POWER, "hysteresis": 1},
        # Hundreds of micro-batches summed in 16 bits would be off by several per cent.
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket + bucket % 2,
        },
        "zero_allow_untested_optimizer": True,
    }


class Engine:
    def __init__(
        self,
        model: Model,
        ranks: Ranks,
        optimizer: OptimizerSettings,
        stage: int,
        dtype: torch.dtype,
        clip_norm: float,
        has_pairs: bool = True,
    ) -> None:
        deepspeed = import_deepspeed(ranks.device)
        if dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError(f"precision=fp16 cannot run on this {ranks.device.type}. Use precision=fp32.")
        self._ranks, self.kernels = ranks, model.kernels
        self._tensors = [
            one for one in published_tensors(model.config) if model.get_parameter(one.parameter).requires_grad
        ]
        self._optimizer = _make_optimizer(model, self._tensors, optimizer, has_pairs)
        config = _deepspeed_config(model, stage, dtype, clip_norm)
        with contextlib.redirect_stdout(io.StringIO()):
            self.model = deepspeed.initialize(model=model, optimizer=self._optimizer, config=config)[0]
        self._scaler = self.model.optimizer.loss_scaler if dtype == torch.float16 else None
        if self._scaler:
            self._scaler.raise_error_at_min_scale = False  # the training loop reports a run that overflows for good
        self._pieces = locate_pieces(self.model, self._tensors)
        # Optimizers make their state at the first step, but a resume must fill it before that.
        for flat in flat_partitions(self.model):
            moments = {name: torch.zeros_like(flat) for name in MOMENTS}
            self._optimizer.state[flat] = {"step": torch.zeros((), device=flat.device), **moments}
        if isinstance(self._optimizer, PartitionedLamb | PartitionedMuon):
            self._optimizer.bind(self._pieces, self._tensors)

    def accumulate(self, loss: Tensor, is_last: bool) -> None:
        """Adds a micro-batch's gradient. The losses of all ranks' micro-batches must sum to the step's loss."""
        self.model.set_gradient_accumulation_boundary(is_last)
        self.model.backward(loss * self._ranks.size)  # DeepSpeed takes the mean over ranks

    def update(self, lr: float) -> float | None:
        """Returns the gradient's norm before clipping, or None if it was not finite and all ranks skipped the step."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self.model.step()
        norm = float(self.model.get_global_grad_norm()) if self.model.was_step_applied() else math.nan
        return norm if math.isfinite(norm) else None

    def _view(self, piece: Piece, kind: str) -> Tensor:
        return (piece.flat.detach() if kind == WEIGHTS else self._optimizer.state[piece.flat][kind])[piece.in_flat]

    def gather(self, kind: str) -> dict[str, Tensor]:
        """The trained tensors' fp32 WEIGHTS or one of their MOMENTS, whole, on rank 0. Every rank must call it."""
        held = {piece.index: piece for piece in self._pieces}
        gathered = {}
        for index, tensor in enumerate(self._tensors):
            whole = torch.zeros(tensor.size, device=self._ranks.device)
            if piece := held.get(index):
                whole[piece.in_tensor] = self._view(piece, kind)
            dist.reduce(whole.view(torch.int32), dst=0)  # as integers, adding zeros keeps every bit
            if self._ranks.is_first:
                gathered[tensor.name] = whole.view(tensor.shape).cpu()
        return gathered

    def restore(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        """The inverse of `gather`. The model must have been built with the same weights: this sets their fp32 copy."""
        for piece in self._pieces:
            if (whole := tensors.get(self._tensors[piece.index].name)) is not None:
                self._view(piece, kind).copy_(whole.view(-1)[piece.in_tensor])

    def counters(self) -> dict[str, Any]:
        updates = int(self._optimizer.state[flat_partitions(self.model)[0]]["step"])
        scaler = {name: getattr(self._scaler, name) for name in _SCALER_STATE} if self._scaler else {}
        return {"updates": updates, "loss_scaler": scaler}

    def restore_counters(self, counters: dict[str, Any]) -> None:
        for flat in flat_partitions(self.model):
            self._optimizer.state[flat]["step"].fill_(counters["updates"])
        for name, value in counters["loss_scaler"].items() if self._scaler else ():
            setattr(self._scaler, name, value)
