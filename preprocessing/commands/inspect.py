"""`bertforge inspect`: statistics measured on the shards themselves, and a few decoded rows."""

import json
from collections import Counter
from typing import Any

import numpy as np

from bertforge.preprocessing import ragged
from bertforge.preprocessing.rows.pairs import IS_NEXT, NO_PAIR, NOT_NEXT
from bertforge.preprocessing.settings import InspectSettings
from bertforge.preprocessing.shards.format import BATCH_ROWS, SPLITS, ShardSet, Split, open_shard_sets
from bertforge.preprocessing.tokenizer.encoding import Tokenizer

_LABELS = {IS_NEXT: "B follows A", NOT_NEXT: "B does not follow A", NO_PAIR: "no pair"}
_ROWS_AT_A_TIME = 16 * BATCH_ROWS


def _measure(split: Split, tokenizer: Tokenizer) -> dict[str, Any]:
    split.check_files(whole=True)
    counts: Counter[str] = Counter()
    for start in range(0, len(split), _ROWS_AT_A_TIME):
        rows = split.take(np.arange(start, min(start + _ROWS_AT_A_TIME, len(split))))
        ids, lengths = ragged.from_arrow(rows["input_ids"])
        positions, masked_counts = ragged.from_arrow(rows["masked_positions"])
        originals, _ = ragged.from_arrow(rows["masked_ids"])
        shown = ids[positions + np.repeat(ragged.offsets_of(lengths)[:-1], masked_counts)]
        labels = rows["next_sentence_label"].to_numpy()
        counts["masked"] += len(originals)
        counts["mask"] += int(np.count_nonzero(shown == tokenizer.mask))
        counts["kept"] += int(np.count_nonzero(shown == originals))
        counts["visible"] += int(np.count_nonzero(tokenizer.is_ordinary[ids]))
        counts["pairs"] += int(np.count_nonzero(labels != NO_PAIR))
        counts["not_next"] += int(np.count_nonzero(labels == NOT_NEXT))

    def ratio(part: float, whole: int) -> float | None:
        return round(part / whole, 5) if whole else None

    masked = counts["masked"]
    return {
        "rows": len(split),
        "tokens": split.tokens,
        "mean_length": ratio(split.tokens, len(split)),
        "masked_share": ratio(masked, counts["visible"] + counts["mask"]),
        "mask_token_share": ratio(counts["mask"], masked),
        "random_token_share": ratio(masked - counts["mask"] - counts["kept"], masked),
        "unchanged_share": ratio(counts["kept"], masked),
        "not_next_share": ratio(counts["not_next"], counts["pairs"]),
    }


def statistics(shards: ShardSet) -> dict[str, Any]:
    described = {name: shards.manifest[name] for name in ("settings", "tokenizer", "corpus")}
    return described | {name: _measure(getattr(shards, name), shards.tokenizer) for name in SPLITS}


def _print_rows(shards: ShardSet, count: int) -> None:
    tokens = shards.tokenizer.tokens
    for index, row in enumerate(shards.train.take(np.arange(min(count, len(shards.train)))).to_pylist()):
        print(f"\nrow {index} ({_LABELS[row['next_sentence_label']]})")
        print(f"  {shards.tokenizer.decode(row['input_ids'])}")
        print(f"  to predict: {' '.join(tokens[original] for original in row['masked_ids'])}")


def run(settings: InspectSettings) -> None:
    sets = open_shard_sets(settings.data)
    if settings.json:
        by_length = {str(shards.seq_len): statistics(shards) for shards in sets}
        print(json.dumps(by_length if len(sets) > 1 else by_length[str(sets[0].seq_len)], indent=1))
        return
    for shards in sets:
        print(shards.folder)
        for section, values in statistics(shards).items():
            print(f"\n{section}")
            for name, value in values.items():
                shown = "-" if value is None else value
                shown = f"{shown:,}" if type(shown) is int else shown
                print(f"  {name:<22} {shown}")
        _print_rows(shards, settings.rows)
        print()
