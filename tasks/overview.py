"""Telling the user what was read from a task's file, and how the model will see its first example."""

import logging

import numpy as np

from bertforge.files.tables.records import listed
from bertforge.model.config import Head
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.tasks.data.examples import Dataset
from bertforge.tasks.data.rows import Rows

log = logging.getLogger(__name__)

_TOKENS_SHOWN = 60


def left_out_of(data: Dataset) -> dict[str, int]:
    return dict(sorted((+data.left_out).items())) | ({"broken examples": len(data.skipped)} if data.skipped else {})


def describe_columns(data: Dataset) -> str:
    chosen = (
        f"{role}{':' if role == 'not read' else ' from'} {listed(own)}" for role, own in data.columns.items() if own
    )
    return "; ".join([f"{data.name} ({data.read_as})", *chosen])


def report_left_out(data: Dataset) -> None:
    if left_out := left_out_of(data):
        is_loss = any(reason.startswith(("broken", "rows with")) for reason in left_out)
        counts = "; ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        log.log(logging.WARNING if is_loss else logging.INFO, "%s: left out %s", data.name, counts)


def report_reading(data: Dataset) -> None:
    log.info(f"read {len(data):,} examples from {describe_columns(data)}")
    report_left_out(data)


def shown(tokens: list[str]) -> str:
    if len(tokens) > _TOKENS_SHOWN:
        tokens = [*tokens[: _TOKENS_SHOWN - 15], f"... ({len(tokens) - _TOKENS_SHOWN} more) ...", *tokens[-15:]]
    return "".join(character if character.isprintable() else " " for character in " ".join(tokens))


def _target(rows: Rows, head: Head, tokens: list[str]) -> str:
    (target,) = rows.targets_of(np.array([0]))
    if head.kind == "span":
        return shown(tokens[target[0] : target[1] + 1]) if target[0] else "no answer in this window"
    if head.kind == "choice":
        return f"number {target + 1} of these {rows.width}"
    return f"{target:g}" if head.is_regression else listed(head.labels[at] for at in np.ravel(target) if at >= 0)


def report_first_example(rows: Rows, head: Head, tokenizer: Tokenizer) -> None:
    """It is spelt from the model's input and targets, and not from the file."""
    ids = [rows.ids[rows.offsets[at] : rows.offsets[at + 1]] for at in range(rows.width)]
    sequences = [[tokenizer.tokens[index] for index in own] for own in ids]
    target = []
    if rows.targets is not None and rows.by_token:
        tagged = zip(sequences[0], rows.targets, strict=False)
        sequences[0] = [f"{token}/{head.labels[tag]}" if tag >= 0 else token for token, tag in tagged]
    elif rows.targets is not None:
        target = [f"-> {_target(rows, head, sequences[0])}"]
    log.info("\n  ".join(["first example:", *map(shown, sequences), *target]))
