"""The model and its optimizer under DeepSpeed ZeRO: accumulation, one update, and state by Hugging Face name."""

import contextlib
import io
import logging
import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bertforge.files.errors import UserError
from bertforge.kernels.selection.devices import DTYPES
from bertforge.kernels.sets import Kernels
from bertforge.model.config import ModelConfig
from bertforge.model.encoder import Layer
from bertforge.model.families.tensor_table import HfTensor
from bertforge.model.fp8 import fp8_scales
from bertforge.model.hf_names import hf_tensors
from bertforge.model.huggingface import Model
from bertforge.model.layers import use_kernels
from bertforge.train.distributed.deepspeed_config import COMMUNICATION_TYPE, deepspeed_config
from bertforge.train.distributed.flat_step import FlatStep
from bertforge.train.distributed.partitions import locate_slices, take_flat_groups
from bertforge.train.distributed.ranks import Ranks
from bertforge.train.distributed.shared_scales import SharedScales
from bertforge.train.optim.lamb import PartitionedLamb
from bertforge.train.optim.muon import PartitionedMuon
from bertforge.train.optim.stable_adamw import PartitionedStableAdamW
from bertforge.train.settings import OptimizerSettings

WEIGHTS = "weights"
MOMENTS = ("exp_avg", "exp_avg_sq")
_REDUCED_BLOCKS = 4
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter")


def import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    with contextlib.redirect_stdout(io.StringIO()):
        import deepspeed
    logging.getLogger("DeepSpeed").disabled = True
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # about its calls
    # None of DeepSpeed's compiled ops is used, so it must not look for nvcc or spend minutes on building one.
    deepspeed.ops.__compatible_ops__ = {}
    # Nor is its Muon. Every engine imports that, and its `torch.compile` would add a second to each rank's start.
    deepspeed.runtime.compiler.compile = lambda: lambda function: function
    return deepspeed


def _block_of(tensor: HfTensor, config: ModelConfig, blocks: int) -> int | None:
    """None if it is reduced after the backward pass."""
    if not blocks or not tensor.is_layer_matrix or tensor.layer is None:
        return None
    # A block leaves once each matrix has had one gradient, and a student's last layer may get two.
    if config.teacher and tensor.layer == config.layers - 1:
        return None
    return tensor.layer * blocks // config.layers


def _parameter_groups(
    model: Model, tensors: list[HfTensor], settings: OptimizerSettings, has_pairs: bool, blocks: int
) -> list[dict[str, Any]]:
    """With `blocks`, the layers' matrices make so many groups, each reduced while the earlier layers' backward runs."""
    kinds: dict[tuple[bool, bool, int | None], dict[str, Tensor]] = {}
    for tensor in tensors:
        # With no pairs their heads get no gradient, and decay alone would shrink them to nothing.
        decays = len(tensor.shape) > 1 and (has_pairs or not tensor.is_for_pairs)
        block = _block_of(tensor, model.config, blocks)
        own = kinds.setdefault((decays, settings.name == "muon" and tensor.is_layer_matrix, block), {})
        own[tensor.parameter] = model.get_parameter(tensor.parameter)
    return [
        {
            "params": list(own.values()),
            "weight_decay": settings.weight_decay if decays else 0.0,
            "trust_ratio": decays,
            "muon": settings.muon_scale if muon else None,
            "reduced_early": block is not None,
        }
        for (decays, muon, block), own in kinds.items()
    ]


def _make_optimizer(
    groups: list[dict[str, Any]], settings: OptimizerSettings, kernels: Kernels
) -> torch.optim.Optimizer:
    betas = settings.betas[0], settings.betas[1]
    if settings.name == "lamb":
        return PartitionedLamb(groups, settings.lr, betas, settings.eps, kernels.lamb)
    if settings.name == "stableadamw":
        return PartitionedStableAdamW(groups, settings.lr, betas, settings.eps)
    adamw = PartitionedMuon if settings.name == "muon" else torch.optim.AdamW
    return adamw(groups, settings.lr, betas, settings.eps, fused=True)


def owns_the_step(stage: int, dtype: torch.dtype) -> bool:
    """Otherwise DeepSpeed's own runs: stages 2 and 3 have no whole gradient buffer, and fp16 needs its loss scaling."""
    return stage == 1 and dtype != torch.float16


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
        overrides: dict[str, Any] | None = None,
        first_fp8_layer: int | None = None,
    ) -> None:
        deepspeed = import_deepspeed(ranks.device)
        if dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise UserError(f"precision=fp16 cannot run on this {ranks.device.type}. Use precision=fp32.")
        self._ranks, self._module, self.config = ranks, model, model.config
        self.scales_loss = dtype == torch.float16
        self.tensors = [one for one in hf_tensors(model.config) if model.get_parameter(one.parameter).requires_grad]
        is_flat = owns_the_step(stage, dtype)
        blocks = _REDUCED_BLOCKS if is_flat and ranks.size > 1 else 0
        groups = _parameter_groups(model, self.tensors, optimizer, has_pairs, blocks)
        self._optimizer = _make_optimizer(groups, optimizer, model.kernels)
        if stage == 3:  # gather a layer's parameters together, as a fused kernel uses those of several modules
            deepspeed.utils.set_z3_leaf_modules(model, [Layer])
        config = deepspeed_config(model, stage, dtype, clip_norm, overrides or {})
        with contextlib.redirect_stdout(io.StringIO()):
            # DeepSpeed works on a clone of the ranks' group, on which NCCL would give up after its own ten minutes.
            deepspeed.init_distributed()
            deepspeed.utils.groups._get_data_parallel_group().set_timeout(ranks.timeout)
            self._zero = deepspeed.initialize(model=model, optimizer=self._optimizer, config=config)[0]
        self._scaler = self._zero.optimizer.loss_scaler if self.scales_loss else None
        if self._scaler:
            self._scaler.raise_error_at_min_scale = False  # the training loop reports a run that overflows for good
        self.layout = locate_slices(self._zero, self.tensors, ranks)
        self._flat = None
        if is_flat:
            sent_as = DTYPES[config[COMMUNICATION_TYPE]]
            self._flat = FlatStep(take_flat_groups(self._zero), self._optimizer, ranks, clip_norm, sent_as)
        self.model: torch.nn.Module = model if is_flat else self._zero
        self.updates = 0
        self.fp8: SharedScales | None = None
        if first_fp8_layer is not None:
            keeps_weights, loss_factor = stage < 3, 1 if is_flat else ranks.size
            scales = fp8_scales(model, ranks.device, first_fp8_layer, keeps_weights, loss_factor)
            self.fp8 = SharedScales(scales, ranks)

        # Optimizers make their state at the first step, but a resume must fill it before that.
        for flat in self.layout.partitions:
            moments = {name: torch.zeros_like(flat) for name in MOMENTS}
            self._optimizer.state[flat] = {"step": torch.zeros((), device=flat.device), **moments}
        if isinstance(self._optimizer, PartitionedLamb | PartitionedStableAdamW):
            self._optimizer.bind(self.layout)
        elif isinstance(self._optimizer, PartitionedMuon):
            self._optimizer.bind(self.layout, self.tensors, dtype if dtype == torch.bfloat16 else torch.float32)

    @property
    def kernels(self) -> Kernels:
        return self._module.kernels

    def use(self, kernels: Kernels) -> None:
        use_kernels(self._module, kernels)

    def use_config(self, config: ModelConfig) -> None:
        """From now on, in steps and in checkpoints. It may differ only in what is read at each pass: rotary thetas."""
        self.config = self._module.config = self._module.encoder.config = config

    def passes(self) -> contextlib.AbstractContextManager[None]:
        """Around a step's forward and backward passes. Outside it nothing is in FP8, and so validation is not."""
        return self.fp8.scales.step() if self.fp8 else contextlib.nullcontext()

    def accumulate(self, loss: Tensor, is_last: bool) -> None:
        """Adds a micro-batch's gradient. The losses of all ranks' micro-batches must sum to the step's loss."""
        if self._flat:
            self._flat.accumulate(loss, is_last)
        else:
            self._zero.set_gradient_accumulation_boundary(is_last)
            self._zero.backward(loss * self._ranks.size)  # DeepSpeed takes the mean over ranks

    def update(self, lr: float, totals: Tensor) -> tuple[float | None, list[float]]:
        """Returns the gradient's norm before clipping, or None if it was not finite and all ranks skipped the step.

        With it come the float64 `totals` summed over all ranks, so that the host waits for the device once for both.
        """
        for group in self._optimizer.param_groups:
            group["lr"], group["count"] = lr, self.updates + 1
        asked_for = len(totals)
        if self.fp8:
            totals = torch.cat([totals, self.fp8.to_sum()])
        if self._flat:
            norm, summed = self._flat.update(totals)
        else:
            self._zero.step()
            norm = float(self._zero.get_global_grad_norm()) if self._zero.was_step_applied() else math.nan
            summed = self._ranks.all_reduce(totals).tolist()
        self.updates += math.isfinite(norm)
        if self.fp8:
            self.fp8.update(summed[asked_for:], was_skipped=not math.isfinite(norm))
        return norm if math.isfinite(norm) else None, summed[:asked_for]

    def partitions(self, kind: str) -> list[Tensor]:
        """This rank's flat fp32 WEIGHTS, or one of their MOMENTS."""
        flats = self.layout.partitions
        return [flat.detach() if kind == WEIGHTS else self._optimizer.state[flat][kind] for flat in flats]

    def restore(self, kind: str, tensors: Mapping[str, Tensor]) -> None:
        """From whole tensors. The model must have been built with the same weights: this sets their fp32 copy."""
        partitions = self.partitions(kind)
        for part in self.layout.own:
            if (whole := tensors.get(self.tensors[part.index].name)) is not None:
                partitions[part.partition][part.in_flat].copy_(whole.view(-1)[part.in_tensor])

    def counters(self) -> dict[str, Any]:
        scaler = {name: getattr(self._scaler, name) for name in _SCALER_STATE} if self._scaler else {}
        return {"updates": self.updates, "loss_scaler": scaler} | ({"fp8_peaks": self.fp8.stored()} if self.fp8 else {})

    def restore_counters(self, counters: dict[str, Any]) -> None:
        self.updates = counters["updates"]
        for flat in self.layout.partitions:
            self._optimizer.state[flat]["step"].fill_(self.updates)
        if self._scaler:
            for name, value in counters["loss_scaler"].items():
                setattr(self._scaler, name, value)
        if self.fp8:
            self.fp8.restore(counters.get("fp8_peaks", {}))
