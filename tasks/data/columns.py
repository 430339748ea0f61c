"""Finding a table's text and label columns. What a column holds counts before its name, and a tie is asked about."""

import re
from collections.abc import Collection, Sequence

from bertforge.files.errors import UnclearError, UserError
from bertforge.files.tables.records import SPLIT_WORDS, TEXT_NAMES, find_name, listed, plain_name
from bertforge.tasks.data.cells import plain_label
from bertforge.tasks.data.labels import is_number, is_spelt_as_missing
from bertforge.tasks.data.sample import Sample

PAIRS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("text_a", "text_b"), ("text1", "text2")),
    *(("question1", "question2"), ("question", "sentence"), ("#1 String", "#2 String"), ("text", "text_pair")),
    *(("sentence_a", "sentence_b"), ("question", "passage"), ("question", "context"), ("query", "passage")),
    *(("query", "document"), ("claim", "evidence")),
)
# These names say that a column is the label. The next only say what it is about.
LABELS = ("gold_label", "label", "labels", "is_duplicate", "class", "target", "y")
TOPICS = ("category", "sentiment", "quality", "score", "rating", "stars", "value", "similarity", "topic", "answer")
EXPECTED = (*(name for pair in PAIRS for name in pair), *LABELS, *TOPICS)
_SENTENCE_WORDS, _FEW_CLASSES = 4, 10
_ID = re.compile(r"(?i)(^|[\W_])(q?id\d?|idx|index|nr|no|row|unnamed: \d+)$|(?-i:[a-z]I[Dd])$")


def text_candidates(sample: Sample, taken: Collection[str | None] = ()) -> list[str]:
    """The columns of sentences or, if there are none, of words. Class names, however long, repeat too much."""
    names = [
        name for name in (*sample.names, *sample.nested_names) if name not in taken and not find_name(LABELS, name)
    ]
    words = {name: sample.words(name) for name in names}
    usual = [name for name in names if find_name(TEXT_NAMES, name) and words[name] >= 0.8]
    found = [name for name in names if words[name] >= _SENTENCE_WORDS or (name in usual and words[name] >= 1.5)]
    found = found or usual or [name for name in names if words[name] >= 0.8 and not _ID.search(name)]
    distinct = {name: sample.distinct(name) for name in found} if len(found) > 1 else {}
    return [name for name in found if name in usual or 4 * distinct.get(name, 1) > max(distinct.values(), default=0)]


def find_texts(
    sample: Sample, text: str | None, pair: str | None = None, pairs: bool = True, taken: Collection[str | None] = ()
) -> tuple[str, ...]:
    """`text` and `pair` are the columns that the user named, if any."""
    if pair and not text:
        raise UserError(f"pair_column={pair} is the second text. Name the first too, with text_column.")
    if text:
        told = {"text_column": text, "pair_column": pair}
        return tuple(sample.told(setting, wanted) for setting, wanted in told.items() if wanted)
    named = (tuple(find_name(sample.names, name) or "" for name in known) for known in PAIRS if pairs)
    known_pairs = [found for found in named if all(name and name not in taken and sample.words(name) for name in found)]
    if len(known_pairs) == 1:
        return known_pairs[0]
    if len(found := sample.names if len(sample.names) == 1 else text_candidates(sample, taken)) == 1:
        return (found[0],)
    if not found:
        raise UserError(f"{sample.path}: no column holds text (found {listed(sample.names)}). Set text_column.")
    first, second = found[0][:60], found[1][:60]
    as_pair = f", text_column={first} pair_column={second} for a pair" if pairs else ""
    raise UnclearError(
        f"{sample.path}: several columns could be the text: {listed(found)}. "
        f"Set text_column={first} for one{as_pair}, or text_column={first}+{second} to join them."
    )


def split_column(sample: Sample) -> str | None:
    """One that says of each row whether it is for training or testing."""
    split_names = set().union(*SPLIT_WORDS.values())
    for name in sample.names:
        if (values := sample.values(name)) and all(str(value).lower() in split_names for value in values):
            return name
    return None


def _could_be_label(sample: Sample, name: str, numeric: bool) -> bool:
    values = [label for value in sample.values(name) if not is_spelt_as_missing(label := plain_label(value))]
    if _ID.search(name) or not values or (distinct := sample.distinct(name)) < 2:
        return False
    if not numeric:
        return distinct <= max(len(sample.rows) / 2, 2)
    first = [plain_label(fields.get(name)) for fields in sample.rows[:100]]
    is_counter = len(first) > 2 and all(map(str.isdecimal, first)) and sorted({*map(int, first)}) == [*map(int, first)]
    return not is_counter and sum(map(is_number, values)) > 0.8 * len(values)


def _is_rival(sample: Sample, name: str) -> bool:
    """To a sentiment or a category. A product or an author is none: it has many values, or codes such as p17."""
    are_codes = all(re.fullmatch(r"[A-Za-z]+[-_]?\d+", str(value)) for value in sample.values(name))
    return sample.distinct(name) <= _FEW_CLASSES and not are_codes


def find_label(
    sample: Sample, told: str | None, taken: Sequence[str | None], numeric: bool = False, usual: Sequence[str] = LABELS
) -> str:
    if told:
        if (name := sample.told("label_column", told)) in taken:
            raise UserError(f"{sample.path}: label_column={told} is also the text or the group. Name another column.")
        return name
    others = [name for name in sample.names if name not in (*taken, split_column(sample))]
    fitting = [name for name in others if _could_be_label(sample, name, numeric)]
    stated = [name for name in others if find_name((*usual, "score") if numeric else usual, name)]
    stated = [name for name in stated if plain_name(name) == "goldlabel"] or stated
    topics = [name for name in others if find_name(TOPICS, name)]
    if any(name in fitting or sample.distinct(name) == 1 for name in stated):  # a sorted file starts with one class
        found = [name for name in stated if name in fitting] or stated
    elif any(plain_name(name) == "goldlabel" for name in stated):
        found = stated
    elif not fitting:  # too few rows to tell, or no labels: what follows says which
        found = stated or topics
    elif set(topics) & set(fitting) and not numeric:
        found = stated + [name for name in fitting if name in topics or _is_rival(sample, name)]
    else:
        found = stated + fitting
    if len(found) == 1:
        return found[0]
    if not found:
        raise UserError(
            f"{sample.path}: no column is clearly the label (found {listed(sample.names)}). Set label_column; for a "
            "file without labels, use `bertforge predict`."
        )
    remedy = f"Set label_column={found[0][:60]} or another"
    if not numeric and all(sample.distinct(name) == 2 for name in found):
        remedy += ", or use task=multilabel to learn them all"
    raise UnclearError(f"{sample.path}: several columns could be the label: {listed(found)}. {remedy}.")
