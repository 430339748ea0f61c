"""`make fp8-accuracy`: FP8 beside bf16, in a published model's first step and in a short run from scratch."""

import itertools
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.commands import bertforge
from benchmarks.plans import plan_of
from benchmarks.study import DEVICE, Study, markdown, parser_for
from benchmarks.unsaved_run import unsaved_run
from bertforge.kernels.fp8.scales import Scales
from bertforge.kernels.selection.backend import select_kernels
from bertforge.model.fp8 import fp8_scales
from bertforge.model.huggingface import Model, build_model
from bertforge.train.data.order import RankBatch
from bertforge.train.distributed.placement import Placement
from bertforge.train.distributed.ranks import Ranks, join_ranks
from bertforge.train.objectives.objective import Loss
from bertforge.train.run_folder import RunFolder

MOST_LOSS_SHARE, LEAST_COSINE, MOST_VALIDATION_GAP = 0.01, 0.98, 0.03
_MICRO_BATCH_TOKENS = 2048
_SHARES = ("fp8_saturated", "fp8_underflowed")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


class _ProductsInFp32(TorchDispatchMode):
    """As a GPU sums bf16. Most CPUs take up to 80 times as long in bf16 itself."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.overloadpacket.__name__ in _PRODUCTS and args[0].dtype == torch.bfloat16 and args[0].is_cpu:
            return operation(*(factor.float() for factor in args), **(kwargs or {})).bfloat16()
        return operation(*args, **(kwargs or {}))


def _loss_and_gradient(model: Model, loss: Loss, batch: RankBatch, scales: Scales | None) -> tuple[float, Tensor]:
    """With the same dropout masks on every call."""
    torch.manual_seed(0)
    weights = torch.tensor(loss.loss_weights, device=DEVICE) / torch.tensor(batch.counts, device=DEVICE).clamp(min=1)
    total, sums = 0.0, [torch.zeros_like(one, dtype=torch.float32) for one in model.parameters()]
    with scales.step() if scales else nullcontext():
        for micro_batch in batch.micro_batches:
            model.zero_grad()
            (own := (loss.loss_sums(model, model.kernels, micro_batch, DEVICE)[0] * weights).sum()).backward()
            total += own.item()
            for summed, parameter in zip(sums, model.parameters(), strict=True):
                summed += 0 if parameter.grad is None else parameter.grad
    if scales:
        scales.update(scales.measurements().peaks.cpu().numpy())
    return total, torch.cat([one.flatten() for one in sums]).double()


def _first_steps(study: Study, init: str, pair_weight: int, ranks: Ranks) -> list[tuple[int, list[float], list[float]]]:
    """(layers in bf16, the loss's relative difference on each batch, the cosine on each), with no update in between.

    The first batch is a run's first step. The later ones have the scales of those before.
    """
    shards, corpus = study.folder / f"shards-{init.replace('/', '-')}", study.options.data / study.options.corpus
    if not (shards / "manifest.json").exists():
        bertforge("preprocess", f"input={corpus}", f"tokenizer={init}", f"out={shards}", "dupe_factor=1")
    plan = plan_of(f"init={init}", f"data={shards}", "precision=fp8", f"pair_loss_weight={pair_weight}")
    kernels = select_kernels("auto", plan.config.workload(torch.bfloat16), DEVICE)
    model = build_model(plan.config, kernels, plan.starting_weights(None)).to(DEVICE, torch.bfloat16).train()
    objective, rows = plan.phases[0].objective, plan.phases[0].batch_size
    scales = {layers: fp8_scales(model, DEVICE, layers) for layers in (plan.first_fp8_layer or 0, 0)}
    results: list[tuple[int, list[float], list[float]]] = [(layers, [], []) for layers in scales]
    for number in range(study.options.batches):
        batch = objective.read_batch(number * rows, rows, 0.0, ranks, _MICRO_BATCH_TOKENS)
        bf16_loss, bf16_gradient = _loss_and_gradient(model, objective, batch, None)
        for layers, differences, cosines in results:
            loss, gradient = _loss_and_gradient(model, objective, batch, scales[layers])
            differences.append(loss / bf16_loss - 1)
            cosines.append(float(torch.cosine_similarity(gradient, bf16_gradient, dim=0)))
    return results


def _short_run(study: Study, model: str, precision: str, seed: int, ranks: Ranks) -> dict[str, float]:
    options, folder = study.options, RunFolder(str(study.folder / f"{model}-{precision}-seed-{seed}"))
    job = [f"data={study.shards('none')}", f"model={model}", "recipe=fast", f"precision={precision}", f"seed={seed}"]
    unsaved_run([*job, f"steps={options.steps}", f"batch_size={options.batch_size}", "peak_tflops=1"], folder, ranks)
    rows = folder.metrics.read()
    shares = {name: max(row.get(name) or 0 for row in rows) for name in _SHARES}
    return {"loss": rows[-1]["val_mlm_loss"], "unigram": rows[0]["unigram_loss"], **shares}


def _continuing(study: Study, ranks: Ranks) -> bool:
    """The limits are on the first step, with a run's defaults."""
    rows, is_within = [], True
    for init, pair_weight in itertools.product(study.options.init, study.options.pair_weights):
        measure = partial(_first_steps, study, init, pair_weight, ranks)
        results = study.remembered(f"{init.replace('/', '-')}-pairs-{pair_weight}", measure)
        for layers, differences, cosines in results:
            figures = ", ".join(f"{one:+.2%}" for one in differences), ", ".join(f"{one:.4f}" for one in cosines)
            rows.append([init, pair_weight, layers, *figures])
        _, differences, cosines = results[0]
        is_within &= abs(differences[0]) < MOST_LOSS_SHARE and cosines[0] > LEAST_COSINE
    header = ["continuing", "pair_loss_weight", "bf16_layers", "the loss, against bf16's", "the gradient's cosine"]
    print(*markdown(header, rows), "", sep="\n")
    return is_within


def _from_scratch(study: Study, ranks: Ranks) -> bool:
    rows, is_within = [], True
    for model, seed in itertools.product(study.options.model, range(study.options.seeds)):
        bf16, fp8 = (
            study.remembered(f"{model}-{precision}-{seed}", partial(_short_run, study, model, precision, seed, ranks))
            for precision in ("bf16", "fp8")
        )
        losses = [f"{bf16['unigram']:.2f}", f"{bf16['loss']:.4f}", f"{fp8['loss']:.4f}"]
        shares = [f"{fp8[name]:.1e}" for name in _SHARES]
        rows.append([model, seed, *losses, f"{fp8['loss'] - bf16['loss']:+.4f}", *shares])
        is_within &= abs(fp8["loss"] - bf16["loss"]) < MOST_VALIDATION_GAP
    header = ["model", "seed", "unigram loss", "validation loss in bf16", "in FP8", "difference"]
    print(*markdown([*header, "most saturated", "most underflowed"], rows), sep="\n")
    return is_within


def main() -> None:
    parser = parser_for(__doc__, steps=500, batch_size=32)
    parser.add_argument("--model", nargs="*", default=["tiny"], help="models to train from scratch")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--init", nargs="*", default=["google-bert/bert-base-uncased"], help="models to continue")
    parser.add_argument("--pair-weights", type=int, nargs="+", default=[1, 0])
    parser.add_argument("--batches", type=int, default=4, help="of recipe=continue")
    study = Study("fp8-accuracy", parser.parse_args())
    with join_ranks(Placement(), DEVICE.type) as ranks, _ProductsInFp32():
        verdicts = _continuing(study, ranks), _from_scratch(study, ranks)
    if not all(verdicts):
        raise SystemExit("FP8 differs from bf16 by more than a limit")


if __name__ == "__main__":
    main()
