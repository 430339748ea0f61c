"""A tag for each word, read off its first token: named entities, or plain tags such as parts of speech."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import pre_tokenizers

from bertforge.files.tables.formats import is_table, open_table
from bertforge.files.tables.records import listed
from bertforge.kernels.cross_entropy.torch_op import IGNORED
from bertforge.model.config import Head
from bertforge.preprocessing.ragged import offsets_of
from bertforge.preprocessing.tokenizer.encoding import Tokenizer
from bertforge.tasks.data import columns
from bertforge.tasks.data.examples import Dataset, Example, Scores, collect, sample_of, softmax
from bertforge.tasks.data.rows import Rows, Windows
from bertforge.tasks.kinds import conll
from bertforge.tasks.settings import TaskSettings


def example_of_text(number: int, text: str) -> Example:
    """Running text, cut into words. Its details are the text, and where each word lies in it."""
    words = pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text)
    return Example(number, tuple(word for word, _ in words), details={"text": text, "spans": [at for _, at in words]})


class TaggingTask:
    name = "ner"
    usual_length: int | None = None

    def __init__(self, settings: TaskSettings) -> None:
        self._settings = settings

    def read(self, path: Path, labelled: bool) -> Dataset:
        settings = self._settings
        if not labelled and is_table(path, settings.encoding):
            table = open_table(path, settings.encoding, filter(None, [settings.text_column]))
            sample, records = sample_of(table)
            if settings.text_column or table.format != "tsv" or columns.first_known(sample, ["text", "sentence"]):
                (name,) = columns.find_texts(sample, path, settings.text_column, pairs=False)
                return collect(
                    table,
                    records,
                    lambda one: [example_of_text(one.number, columns.text_cell(one.fields, name))],
                    settings.skip_bad,
                )
        return conll.read_conll(path, settings.encoding, settings.label_column, labelled)

    def new_head(self, train: Dataset) -> Head:
        counts = Counter(tag for example in train.examples for tag in example.target)
        if conll.are_entities(set(counts)):
            kinds = sorted({tag[2:] for tag in counts if tag != "O"})
            return Head("tokens", ("O", *(f"{mark}-{kind}" for kind in kinds for mark in "BI")))
        odd = {tag for tag in counts if tag != "O" and not conll.are_entities({tag})}
        if "O" in counts and len(odd) < len(counts) / 2 and sum(counts[tag] for tag in odd) < counts.total() / 100:
            self._check_tags(train, set(counts) - odd)  # a slip among entity tags must not make them plain ones
        return Head("tokens", tuple(sorted(counts)))

    @staticmethod
    def _check_tags(data: Dataset, known: set[str]) -> None:
        for example in data.examples:
            for number, tag in zip(example.details, example.target, strict=True):
                if tag not in known:
                    cause = f'the tag "{tag[:40]}" is not known (there are {listed(sorted(known))})'
                    raise data.error(number, f"{cause}. Mend it, or set label_column to the column with such tags.")

    def _gold(self, data: Dataset, head: Head) -> list[Sequence[str]]:
        """In IOB2, if they are entities."""
        if not conll.are_entities(set(head.labels)):
            self._check_tags(data, set(head.labels))
            return [example.target for example in data.examples]
        found = {tag for example in data.examples for tag in example.target if conll.are_entities({tag})}
        kinds = {label[2:] for label in head.labels}
        self._check_tags(data, {"O", *head.labels, *(tag for tag in found if tag[2:] in kinds)})
        return [conll.as_iob2(example.target) for example in data.examples]

    def encode(self, data: Dataset, head: Head, tokenizer: Tokenizer) -> Rows:
        ids, word_lengths = tokenizer.encode([word for example in data.examples for word in example.texts])
        # A word that gives no token still needs a place for its tag.
        ids = np.insert(ids, offsets_of(word_lengths)[:-1][word_lengths == 0], tokenizer.unk)
        word_starts = offsets_of(np.maximum(word_lengths, 1))
        bounds = word_starts[offsets_of(np.array([len(example.texts) for example in data.examples]))]
        windows = Windows.over(np.diff(bounds), head.max_len - 2, self._settings.stride)
        rows = Rows.of(ids, windows.segments(bounds), None, tokenizer)
        rows.details, rows.by_token = windows.own_places(rows)[word_starts[:-1]], True
        if data.examples[0].target is not None:
            indexes = {label: index for index, label in enumerate(head.labels)}
            rows.targets = np.full(len(rows.ids), IGNORED)
            rows.targets[rows.details] = [indexes.get(tag, IGNORED) for tags in self._gold(data, head) for tag in tags]
        return rows

    def decode(self, data: Dataset, rows: Rows, logits: np.ndarray, head: Head) -> list[Any]:
        """For each sentence, (tags, their probabilities)."""
        chances = softmax(logits[rows.details])
        cuts = offsets_of(np.array([len(example.texts) for example in data.examples]))[1:-1]
        tags = np.array(head.labels, object)[chances.argmax(1)]
        return list(zip(np.split(tags, cuts), np.split(chances.max(1), cuts), strict=True))

    def trivial(self, data: Dataset, head: Head) -> list[Any]:
        ((commonest, _),) = Counter(tag for tags in self._gold(data, head) for tag in tags).most_common(1)
        return [([commonest] * len(example.texts), None) for example in data.examples]

    def score(self, data: Dataset, predictions: Sequence[Any], head: Head) -> Scores:
        gold, predicted, scores = self._gold(data, head), [tags for tags, _ in predictions], {}
        if conll.are_entities(set(head.labels)):
            predicted = [conll.as_iob2(tags) for tags in predicted]
            wanted, found = (
                {(at, *one) for at, tags in enumerate(side) for one in conll.entities(tags)}
                for side in (gold, predicted)
            )
            scores = _entity_scores(wanted, found)
            scores["classes"] = {
                kind: _entity_scores(*({one for one in side if one[1] == kind} for side in (wanted, found)))
                | {"examples": sum(one[1] == kind for one in wanted)}
                for kind in sorted({one[1] for one in wanted | found})
            }
        flat_gold, flat = ([tag for tags in side for tag in tags] for side in (gold, predicted))
        accuracy = 100 * float(np.mean(np.array(flat_gold) == np.array(flat)))
        return scores | {
            "accuracy": accuracy,
            "words": len(flat),
            "constant_prediction": len({*flat}) == 1 < len({*flat_gold}),
        }

    def written(self, example: Example, prediction: Any, head: Head) -> list[dict[str, Any]]:
        tags, chances = prediction
        if not isinstance(example.details, dict):
            words = zip(example.details, example.texts, tags, chances.round(6).tolist(), strict=True)
            return [{"line": line, "word": word, "label": tag, "probability": p} for line, word, tag, p in words]
        text, spans, found = example.details["text"], example.details["spans"], []
        each_word = [(tag, at, at + 1) for at, tag in enumerate(tags)]
        for label, first, last in conll.entities(tags) if conll.are_entities(set(head.labels)) else each_word:
            start, end, chance = spans[first][0], spans[last - 1][1], round(float(chances[first:last].mean()), 6)
            found.append({"text": text[start:end], "label": label, "start": start, "end": end, "probability": chance})
        return [{"text": text, "spans": found}]


def _entity_scores(wanted: set, found: set) -> Scores:
    right = 100 * len(wanted & found)
    return {
        "f1": 2 * right / max(len(wanted) + len(found), 1),
        "precision": right / max(len(found), 1),
        "recall": right / max(len(wanted), 1),
    }
