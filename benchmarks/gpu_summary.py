"""`gpu_check`'s results as lines against their targets, and as the panels of a chart."""

from collections.abc import Iterator
from typing import Any

_TOKEN_TARGETS = {128: 270_000, 512: 245_000, 1024: 210_000}  # on an H100: BERT's two lengths, ModernBERT's first
_FP8_TARGETS = {128: 340_000}
_RATIO_TARGETS = {
    "micro-step": (1.3, ("transformers eager", "transformers compiled")),
    "attention": (1.0, ("flash",)),
    "attention on full rows": (1.0, ("flash", "cudnn")),
    "local attention": (1.0, ("flash",)),
    "LayerNorm": (1.0, ("compiled",)),
    "GeGLU": (1.0, ("compiled",)),
}


def _comparisons(results: dict[str, Any]) -> dict[str, dict[str, dict[str, float]]]:
    """Title -> rival -> figures, for the rivals that ran."""
    comparisons = {
        title: {name: figures for name, figures in rivals.items() if "error" not in figures}
        for part in ("pretrain", "micro-step", "kernels")
        for title, rivals in results.get(part, {}).items()
        if title.partition(" at ")[0] in ("pretrain", *_RATIO_TARGETS)
    }
    for title, rivals in results.get("fp8", {}).items():
        if title in comparisons:
            comparisons[title]["bertforge in FP8"] = rivals["bertforge"]
    return comparisons


def _fp8_lines(results: dict[str, Any]) -> Iterator[str]:
    part = results.get("fp8", {})
    if "left out" in part:
        yield f"FP8 is left out: {part['left out']}"
    for title in (title for title in part if title.startswith("pretrain at ")):
        rate = part[title]["bertforge"]["tokens_per_second"]
        line = f"FP8 {title}: {rate:,.0f} tokens/s"
        if bf16 := results.get("pretrain", {}).get(title):
            line += f", {rate / bf16['bertforge']['tokens_per_second']:.2f} times the headline"
        target = _FP8_TARGETS.get(int(title.split()[-1]))
        yield line + (f" (target on an H100: {target:,})" if target else "")


def _comparison_line(title: str, rivals: dict[str, dict[str, float]]) -> str:
    kind, _, length = title.partition(" at ")
    if "bertforge" not in rivals:
        return f"FAILED {title}: our own code did not run; the JSON file says why"
    if kind == "pretrain":
        target = f" (target on an H100: {_TOKEN_TARGETS[int(length)]:,})" if int(length) in _TOKEN_TARGETS else ""
        return f"HEADLINE {title}: {rivals['bertforge']['tokens_per_second']:,.0f} tokens/s{target}"
    least, wanted = _RATIO_TARGETS[kind]
    if not (peers := [peer for peer in wanted if peer in rivals]):
        return f"{title}: no peer ran"
    ratio = min(rivals[peer]["ms"] for peer in peers) / rivals["bertforge"]["ms"]
    return f"{title}: {ratio:.2f} times the speed of the best of {' and '.join(peers)} (target {least})"


def _other_lines(results: dict[str, Any]) -> Iterator[str]:
    yield from _fp8_lines(results)
    if save := results.get("pretrain", {}).get("save"):
        yield f"a save stops training for {save['stop_seconds']:.2f} s, and is written after {save['seconds']:.1f} s"
    for name, run in results.get("learning", {}).get("runs", {}).items():
        losses = f"masked-LM loss {run['first_loss']:.2f} to {run['last_loss']:.2f}"
        yield (
            f"FAILED learning, {name}: {losses}, {run['problem']}" if run["problem"] else f"learning, {name}: {losses}"
        )
    if rate := results.get("products", {}).get("tflops"):
        yield f"cuBLAS sustains {rate:.0f} TFLOP/s on a layer's 12 products"
    if rate := results.get("products", {}).get("tflops in FP8"):
        yield f"cuBLAS sustains {rate:.0f} TFLOP/s on them in FP8"
    for name, part in results.items():
        if "error" in part:
            yield f"FAILED {name}: {part['error']}"


def summary(results: dict[str, Any]) -> list[str]:
    lines = [*(_comparison_line(*comparison) for comparison in _comparisons(results).items()), *_other_lines(results)]
    if "pretrain" in results and not any(line.startswith(("HEADLINE", "FAILED pretrain")) for line in lines):
        lines.append("FAILED pretrain: there is no headline")
    return lines


def panels(results: dict[str, Any]) -> dict[str, dict[str, float]]:
    drawn = {}
    for title, rivals in _comparisons(results).items():
        is_rate = title.startswith(("pretrain", "micro"))
        key, unit = ("tokens_per_second", "tokens/s") if is_rate else ("ms", "ms, less is better")
        drawn[f"{title} ({unit})"] = {name: figures[key] for name, figures in rivals.items()}
    return drawn
