"""The shards of real Wikipedia text, read back with plain pyarrow and judged against plain `tokenizers`."""

import html
import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest
import tokenizers

from support.commands import bertforge, hub_model, read_metrics, read_rows, shared_corpus

pytestmark = pytest.mark.slow

PASSES = 2
CLS, SEP, MASK, FIRST_ORDINARY = 101, 102, 103, 999  # in Google's uncased vocabulary


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wikipedia")
    settings = [f"input={shared_corpus('enwiki-extracted-2015')}", "seq_len=[128,512]", f"dupe_factor={PASSES}"]
    bertforge("preprocess", *settings, f"tokenizer={hub_model('google-bert/bert-base-uncased')}", f"out={folder}")
    return folder


@pytest.fixture(scope="module")
def corpus_counts(out):
    """How often each id occurs in the articles' bodies."""
    tokenizer = tokenizers.Tokenizer.from_file(str(out / "128/tokenizer/tokenizer.json"))
    counts, words = np.zeros(tokenizer.get_vocab_size(), int), Counter()
    for path in shared_corpus("enwiki-extracted-2015").glob("*/*"):
        for body in re.findall(r"<doc .*?>\n.*?\n(.*?)</doc>", path.read_text(), re.DOTALL):
            words.update(html.unescape(body).replace("\n", " ").split(" "))
    # No token spans a space, so each distinct word is encoded once, together with all that occur as often.
    for count, same in itertools.groupby(words.most_common(), key=lambda entry: entry[1]):
        ids = tokenizer.encode(" ".join(word for word, _ in same), add_special_tokens=False).ids
        np.add.at(counts, ids, count)
    return counts


class Rows:
    def __init__(self, table):
        self.table = table
        self.shown = table["input_ids"].combine_chunks().flatten().to_numpy()
        self.lengths = table["input_ids"].combine_chunks().value_lengths().to_numpy()
        self.starts = np.cumsum(self.lengths) - self.lengths
        positions = table["masked_positions"].combine_chunks()
        self.masked = positions.flatten().to_numpy() + np.repeat(self.starts, positions.value_lengths().to_numpy())
        self.ids = self.shown.copy()
        self.ids[self.masked] = table["masked_ids"].combine_chunks().flatten().to_numpy()
        self.b_starts = table["b_start"].to_numpy().astype(int)
        self.labels = table["next_sentence_label"].to_numpy()


@pytest.fixture(scope="module", params=[128, 512])
def seq_len(request):
    return request.param


@pytest.fixture(scope="module")
def rows(out, seq_len):
    return Rows(read_rows(out / str(seq_len)))


def test_every_row_is_cls_a_sep_b_sep(rows, seq_len):
    assert rows.lengths.max() == seq_len
    assert (rows.b_starts > 2).all() and (rows.lengths > rows.b_starts + 1).all()
    assert np.array_equal(np.flatnonzero(rows.shown == CLS), rows.starts)
    separators = np.stack([rows.starts + rows.b_starts - 1, rows.starts + rows.lengths - 1], 1)
    assert np.array_equal(np.flatnonzero(rows.shown == SEP), separators.ravel())
    assert (np.diff(rows.masked) > 0).all()


def test_15_percent_are_masked_80_10_10_and_never_with_special_or_unused_tokens(rows):
    shown, original = rows.shown[rows.masked], rows.ids[rows.masked]
    shares = [np.mean(shown == MASK), np.mean((shown != MASK) & (shown != original)), np.mean(shown == original)]
    rate = len(original) / np.sum(rows.ids >= FIRST_ORDINARY)
    print("masked", rate, shares)
    assert rate == pytest.approx(0.15, abs=0.005)
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    assert original.min() >= FIRST_ORDINARY and shown[shown != MASK].min() >= FIRST_ORDINARY
    assert np.sum(rows.shown == MASK) == np.sum(shown == MASK)


def test_half_the_pairs_come_from_another_document(rows):
    print("not next", rows.labels.mean())
    assert rows.labels.mean() == pytest.approx(0.5, abs=0.01)
    assert np.array_equal(rows.labels == 1, rows.table["doc_a"].to_numpy() != rows.table["doc_b"].to_numpy())


def test_lengths_do_not_give_the_label_away(rows, seq_len):
    """Tables of majorities over A's, B's and the row's length, learnt on one half and scored on the other."""
    a, b, half = rows.b_starts, rows.lengths - rows.b_starts, len(rows.labels) // 2
    accuracies = []
    for cells in (a, b, a + b, *(a // width * 1024 + b // width for width in (1, seq_len // 32, seq_len // 8))):
        votes = np.bincount(cells[:half], 2.0 * rows.labels[:half] - 1, minlength=cells.max() + 1)
        accuracies.append(np.mean((votes[cells[half:]] > 0) == rows.labels[half:]))
    print("label from lengths", max(accuracies))
    assert max(accuracies) <= 0.53


@pytest.mark.parametrize("number", range(PASSES))
def test_each_pass_keeps_the_tokens_of_the_corpus(number, out, seq_len, corpus_counts):
    parts = (read_rows(out / str(seq_len), *where) for where in (("train", f"{number:03}-*"), ("validation",)))
    counts = sum(np.bincount(Rows(part).ids, minlength=len(corpus_counts)) for part in parts)
    counts[[CLS, SEP]] = 0
    kept = np.minimum(counts, corpus_counts).sum() / corpus_counts.sum()
    print("kept", kept)
    assert kept >= 0.99 and counts.sum() <= 1.001 * corpus_counts.sum()


def test_rows_are_shuffled_and_validation_has_its_own_documents(rows, out, seq_len):
    documents = rows.table["doc_a"].to_numpy()
    assert abs(np.corrcoef(documents.astype(float), np.arange(len(documents)))[0, 1]) < 0.03
    assert np.mean(documents[1:] == documents[:-1]) < 0.01
    validation = read_rows(out / str(seq_len), "validation")
    held_out = {*validation["doc_a"].to_pylist(), *validation["doc_b"].to_pylist()}
    assert len(held_out) > 5 and held_out.isdisjoint([*documents.tolist(), *rows.table["doc_b"].to_pylist()])


def test_inspect_reports_what_pyarrow_sees(rows, out, seq_len):
    reported = json.loads(bertforge("inspect", f"data={out}/{seq_len}", "json=true").stdout)["train"]
    assert (reported["rows"], reported["tokens"]) == (len(rows.lengths), len(rows.ids))
    assert reported["masked_share"] == pytest.approx(len(rows.masked) / np.sum(rows.ids >= FIRST_ORDINARY), abs=1e-5)
    assert reported["mask_token_share"] == pytest.approx(np.mean(rows.shown[rows.masked] == MASK), abs=1e-5)


def test_both_lengths_train(out, tmp_path):
    phases = ["steps=40", "batch_size=8", "phase2.steps=3", "phase2.batch_size=2", "optimizer.lr=3e-3", "warmup=0.1"]
    bertforge("pretrain", f"data={out}", f"out={tmp_path}", "model=tiny", *phases, "wandb.mode=disabled")
    losses = [row["val_mlm_loss"] for row in read_metrics(tmp_path, "val_mlm_loss")]
    assert len(losses) == 2 and max(losses) < np.log(30522) - 2
