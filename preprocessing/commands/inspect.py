"""`bertforge inspect`: statistics measured on the shards themselves, and a few decoded rows."""

import bisect
import json
import logging
from collections import Counter
from typing import Any

import numpy as np

from bertforge.preprocessing import ragged
from bertforge.preprocessing.rows.pairs import IS_NEXT, NO_PAIR, NOT_NEXT
from bertforge.preprocessing.settings import InspectSettings
from bertforge.preprocessing.shards.format import SPLITS, ShardSet, Split, open_shard_sets
from bertforge.preprocessing.shards.remote import RemoteSplit
from bertforge.preprocessing.tokenizer.byte_level import ByteLevelTokenizer
from bertforge.preprocessing.tokenizer.encoding import Tokenizer

log = logging.getLogger(__name__)

_LABELS = {IS_NEXT: "B follows A", NOT_NEXT: "B does not follow A", NO_PAIR: "no pair"}
_TOKENS_AT_A_TIME, _LONGEST_SHOWN = 1 << 22, 512
_LABEL_WIDTH = 28
_SAMPLE_MB_OF_A_STORE = 32
_SHARES = {
    "masked_share": "tokens to predict",
    "mask_token_share": "  replaced by [MASK]",
    "random_token_share": "  replaced by a random token",
    "unchanged_share": "  left as they are",
    "not_next_share": "pairs whose B is not next",
}


def _rows_to_measure(split: Split, seq_len: int, sample_mb: float | None) -> list[range]:
    is_remote = isinstance(split, RemoteSplit)
    if sample_mb is None:
        sample_mb = _SAMPLE_MB_OF_A_STORE if is_remote else 0
    # In a store, the record batches' checksums must do: those of whole files would take a second download.
    split.check_files(whole=not (sample_mb or is_remote))
    if sample_mb:
        return split.spread_sample(sample_mb * 1e6)
    at_a_time = _TOKENS_AT_A_TIME // seq_len
    return [range(start, min(start + at_a_time, len(split))) for start in range(0, len(split), at_a_time)]


def _measure(split: Split, tokenizer: Tokenizer, parts: list[range]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    for part in parts:
        rows = split.take(np.arange(part.start, part.stop))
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

    masked, measured = counts["masked"], sum(map(len, parts))
    return {
        "rows": len(split),
        **({"sampled_rows": measured} if measured < len(split) else {}),
        "tokens": split.tokens,
        "mean_length": ratio(split.tokens, len(split)),
        "masked_share": ratio(masked, counts["visible"] + counts["mask"]),
        "mask_token_share": ratio(counts["mask"], masked),
        "random_token_share": ratio(masked - counts["mask"] - counts["kept"], masked),
        "unchanged_share": ratio(counts["kept"], masked),
        "not_next_share": ratio(counts["not_next"], counts["pairs"]),
    }


def statistics(shards: ShardSet, sample_mb: float | None = None) -> dict[str, Any]:
    described = {name: shards.manifest[name] for name in ("settings", "tokenizer", "corpus")}
    for name in SPLITS:
        split = getattr(shards, name)
        described[name] = _measure(split, shards.tokenizer, _rows_to_measure(split, shards.seq_len, sample_mb))
    return described


def _percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{share:.{digits}%}"


def _print_table(title: str, rows: list[tuple[str, ...]], headings: tuple[str, ...] = ()) -> None:
    """With `headings`, the cells are figures, and line up on the right."""
    align = ">14" if headings else ""
    print(f"\n{title:<{_LABEL_WIDTH + 3}}{''.join(f'{heading:{align}}' for heading in headings)}".rstrip())
    for label, *cells in rows:
        print(f"  {label:<{_LABEL_WIDTH}} {''.join(f'{cell:{align}}' for cell in cells)}")


def _spelt(value: Any) -> str:
    """As on the command line."""
    if isinstance(value, dict):
        return ", ".join(f"{name} {_spelt(one)}" for name, one in value.items())
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value)


def _corpus_rows(corpus: dict[str, Any]) -> list[tuple[str, ...]]:
    lengths = "median {median:,}, longest {longest:,}; 80% have from {10%:,} to {90%:,}".format(
        **corpus["document_tokens"]
    )
    rows: list[tuple[str, ...]] = [
        ("documents", f"{corpus['documents']:,}"),
        ("  dropped as duplicates", f"{corpus['duplicate_documents']:,}"),
        ("  held out for validation", f"{corpus['validation_documents']:,}"),
        ("  of only one sentence", f"{corpus['one_sentence_documents']:,}"),
        ("tokens a document", lengths),
        ("sentences", f"{corpus['sentences']:,}"),
        ("tokens", f"{corpus['tokens']:,}"),
        ("  for training", f"{corpus['train_tokens']:,}"),
        ("  for validation", f"{corpus['validation_tokens']:,}"),
        ("  [UNK]", f"{corpus['unknown_tokens']:,}"),
        ("unigram loss", f"{corpus['unigram_loss']:.2f}, the masked-LM loss of word frequencies alone"),
    ]
    left_out = [f"{count:,} {reason}" for reason, count in corpus["left_out"].items()] or ["nothing"]
    rows += [("" if index else "left out in reading", text) for index, text in enumerate(left_out)]
    return [*rows, ("fingerprint", corpus["fingerprint"])]


def _source_rows(source: dict[str, Any]) -> list[tuple[str, ...]]:
    languages = ", ".join(f"{code} {share:.0%}" for code, share in source["languages"].items())
    return [
        ("size", f"{source['documents']:,} documents, {source['tokens']:,} tokens"),
        ("languages", languages or "unknown"),
        ("tokens a word", f"{source['pieces_per_word']:.2f}"),
        ("tokens that are [UNK]", _percent(source["unknown_share"], 3)),
        ("times taken in each pass", f"{source['repeats_per_pass']:.3g}"),
    ]


def _split_rows(splits: list[dict[str, Any]]) -> list[tuple[str, ...]]:
    rows = [(name, *(f"{split[name]:,}" for split in splits)) for name in ("rows", "tokens")]
    rows.append(("tokens a row", *(f"{split['mean_length']:.1f}" if split["rows"] else "-" for split in splits)))
    if any("sampled_rows" in split for split in splits):
        rows.append(("rows sampled and verified", *(f"{one.get('sampled_rows', one['rows']):,}" for one in splits)))
    for name, label in _SHARES.items():
        if any(split[name] is not None for split in splits):
            rows.append((label, *(_percent(split[name]) for split in splits)))
    return rows


def _print_statistics(figures: dict[str, Any], with_corpus: bool) -> None:
    _print_table("Made with", [(name, _spelt(value)) for name, value in figures["settings"].items()])
    if with_corpus:
        tokenizer = figures["tokenizer"]
        _print_table("Tokenizer", [("size", f"{tokenizer['size']:,}"), ("fingerprint", tokenizer["fingerprint"])])
        _print_table("Corpus", _corpus_rows(figures["corpus"]))
        for name, source in figures["corpus"]["sources"].items():
            _print_table(f"Source: {name}", _source_rows(source))
    _print_table("Measured on the shards", _split_rows([figures[name] for name in SPLITS]), SPLITS)


def _shown_token(index: int, tokenizer: Tokenizer) -> str:
    """A byte-level token's own name is hard to read, but is all that white space or a part of a character has."""
    if not isinstance(tokenizer, ByteLevelTokenizer):
        return tokenizer.tokens[index]
    text = tokenizer.decode([index])
    return text if text and "\ufffd" not in text else tokenizer.tokens[index].replace(" ", tokenizer.as_token(" "))


def _print_rows(shards: ShardSet, count: int) -> None:
    tokenizer = shards.tokenizer
    for index, row in enumerate(shards.train.take(np.arange(min(count, len(shards.train)))).to_pylist()):
        ids = row["input_ids"]
        shown = f"; the first {_LONGEST_SHOWN} of its {len(ids):,} tokens" if len(ids) > _LONGEST_SHOWN else ""
        print(f"\nRow {index} ({_LABELS[row['next_sentence_label']]}{shown})")
        print("  " + tokenizer.decode(ids[:_LONGEST_SHOWN]).replace("\n", "\\n"))
        originals = row["masked_ids"][: bisect.bisect_left(row["masked_positions"], _LONGEST_SHOWN)]
        print("  to predict:", *(_shown_token(original, tokenizer) for original in originals))


def run(settings: InspectSettings) -> None:
    sets = open_shard_sets(settings.data)
    for warning in sets[0].warnings():
        log.warning(warning)
    if settings.json:
        by_length = {str(shards.seq_len): statistics(shards, settings.sample_mb) for shards in sets}
        print(json.dumps(by_length if len(sets) > 1 else by_length[str(sets[0].seq_len)], indent=1))
        return
    for shards in sets:
        is_first = shards is sets[0]
        print(f"{shards.folder}: rows of up to {shards.seq_len:,} tokens")
        figures = statistics(shards, settings.sample_mb)
        _print_statistics(figures, is_first or shards.manifest["corpus"] != sets[0].manifest["corpus"])
        _print_rows(shards, settings.rows)
        print()
