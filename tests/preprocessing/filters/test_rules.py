import random
from dataclasses import asdict
from functools import cache
from itertools import product

import numpy as np
import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing.filter_settings import C4Settings, FineWebSettings, GopherSettings
from bertforge.preprocessing.filters.chain import chosen_filters
from bertforge.preprocessing.filters.rules.words import Words
from bertforge.preprocessing.readers.documents import text_of
from bertforge.preprocessing.settings import PreprocessSettings
from support import plain_rules
from support.filtering import documents_of, filtered, real_texts, reasons

SECTIONS = {"gopher": GopherSettings, "c4": C4Settings, "fineweb": FineWebSettings}
NAMES = ["".join(letters) for letters in product("bcdfghjklm", "aeiou", "npqrs", "aeiou")]  # different, of 4 letters
PROSE = "\n".join(f"The {name} went to the river." for name in NAMES[:5])


def only(section, rule, **threshold):
    """The keys for one rule alone, at its default unless a `value` is given."""
    defaults = asdict(SECTIONS[section]())
    off = {name: None for name in defaults if name not in (rule, "stop_words", "short_line")}
    keys = SECTIONS[section](**off, **{rule: threshold.get("value", defaults[rule])})
    return {"filters": [section], section: keys}


def words(count, start=0):
    return " ".join(NAMES[start : start + count])


def lines(*parts):
    """(how many, what each is with a different word for {})"""
    forms = [form for count, form in parts for _ in range(count)]
    return "\n".join(form.format(name) for form, name in zip(forms, NAMES, strict=False))


def padded(text, size):
    return f"{text} {'z' * (size - len(text) - 1)}"


def repeating(n, characters):
    """A run of n words with so many letters, twice."""
    run = f"{words(n - 1)} {'y' * (characters - 4 * (n - 1))}"
    return f"{run} x {run}"


def at_share(text, size):
    """Exactly at a threshold on the share of the text, and a character past it."""
    return padded(text, size), padded(text, size - 1)


# A text at the published threshold, and one just past it.
BOUNDARIES = {
    "gopher.min_words": (words(50), words(49) + " , ."),
    "gopher.max_words": ("a " * 100_000, "a " * 100_001),
    "gopher.min_word_length": ("ab abcd , .", "ab abc"),
    "gopher.max_word_length": ("abcdefghij", "abcdefghij abcdefghijk"),
    "gopher.max_hashes": (words(9) + " #", words(8) + " #"),
    "gopher.max_ellipses": (words(18) + " ... …", words(17) + " ... …"),
    "gopher.max_bullet_lines": (lines((9, "• {}"), (1, "{}")), lines((5, "  - {}"), (5, "• {}"), (1, "{}"))),
    "gopher.max_ellipsis_lines": (lines((3, "{}..."), (7, "{}")), lines((2, "{}..."), (1, "{}…"), (6, "{}"))),
    "gopher.min_letter_words": (words(8) + " 12,", words(7) + " 12,"),
    "gopher.min_stop_words": ("the end of", "the end the The Of"),
    "gopher.max_repeated_paragraphs": (lines((4, "a\n"), (6, "{}\n")), lines((4, "a\n"), (5, "{}\n"))),
    "gopher.max_repeated_paragraph_text": at_share("abcd\n\nabcd\n\nx", 20),
    "gopher.max_repeated_lines": (lines((4, "a"), (6, "{}")), lines((4, "a"), (5, "{}"))),
    "gopher.max_repeated_line_text": at_share("abcd\nabcd\nx", 20),
    "gopher.max_top_2gram": at_share(repeating(2, 19), 200),
    "gopher.max_top_3gram": at_share(repeating(3, 16), 200),
    "gopher.max_top_4gram": at_share(repeating(4, 13), 200),
    **{f"gopher.max_repeated_{n}grams": at_share(repeating(n, 10 * (20 - n)), 1000) for n in range(5, 11)},
    "fineweb.min_punctuated_lines": (lines((3, "{}."), (22, "{}")), lines((3, "{}."), (23, "{},"))),
    "fineweb.max_short_lines": (lines((67, "a" * 30), (33, "a" * 31)), lines((67, "a" * 30), (32, "a" * 31))),
    "fineweb.max_repeated_line_text": at_share("ab\nab\nx", 202),
    "fineweb.max_line_breaks": ("a, b\nc d\ne f\ng h i", "a b\nc d\ne f\ng h i"),
    "c4.min_sentences": ("One. Two? Three!\nFour. Five", "Mr. J. Smith is one. Two...  still?!\nThree. Four is 3.14"),
    "c4.lorem_ipsum": ("Lorem, ipsum.", "It says Lorem Ipsum."),
    "c4.curly_bracket": ("a [b] (c)", "a {b}"),
}


@pytest.mark.parametrize("key", BOUNDARIES)
def test_a_rule_keeps_a_text_at_its_threshold_and_drops_one_past_it_unless_it_is_null(key):
    section, rule = key.split(".")
    at, past = reasons(BOUNDARIES[key], "en", **only(section, rule))
    assert at is None and past.endswith(f"({key})")
    assert reasons(BOUNDARIES[key], "en", **only(section, rule, value=None)) == [None, None]


@pytest.mark.parametrize(
    ("rule", "stays", "goes"),
    [
        ("max_word_length", f"It is {'a' * 1000} long.", f"It is {'a' * 1001} long."),
        ("end_punctuation", 'He said "so"', "He said so..."),
        ("end_punctuation", "Did he say so?", "He said so:"),
        ("min_line_words", "Here are three.", "Only two."),
        ("javascript", "Java has no script.", "Please turn JavaScript on."),
        ("policy", "We bake cookies here.", "This site Uses Cookies."),
    ],
)
def test_c4_removes_a_line_and_counts_it(rule, stays, goes):
    text = f"{PROSE}\n{goes}\n{stays}"
    result = filtered([text], "en", filters=["c4"])
    assert text_of(result.kept[0]) == f"{PROSE}\n{stays}"
    ((note, count),) = result.counts.steps["c4"].notes.items()
    assert f"(c4.{rule})" in note and count == 1
    assert text_of(filtered([text], "en", filters=["c4"], c4=C4Settings(**{rule: None})).kept[0]) == text


def test_an_edited_document_keeps_its_id_url_indentation_and_blank_lines():
    long = "Words go on and on. " * 3000 + "End."  # which is cut into two paragraphs
    text = f"Menu\n\n{PROSE}\n\nA heading\n    It is[1] so.[citation needed]\nShare\n\n{long}\nFooter"
    for language in ("en", "auto"):
        (kept,) = filtered([text], language, filters=["c4"], rule_languages=["en"]).kept
        assert text_of(kept) == f"{PROSE}\n\n    It is so.\n\n{long}"
        assert (kept.id, kept.url) == ("0", "https://example.org/0")


@cache
def sample():
    """Crawled pages with their menus, articles, chapters, and texts of few words that repeat in every way."""
    texts = [*real_texts("commoncrawl-wet"), *real_texts("parquet/test1.parquet")[:25]]
    texts += [*real_texts("enwiki-extracted-recent/AA/wiki_00")[:10], *real_texts("gutenberg-en/11-0.txt")[:3]]
    draw = random.Random(0).choices
    texts += ["a " + "".join(draw(["a ", "bb ", "the ", "- c... ", "#d.\n", "e\n\n"], k=8 * n)) for n in range(20)]
    return [text_of(document) for document in documents_of(text[:4000] for text in texts)]


@pytest.mark.parametrize("section", ["gopher", "fineweb"])
def test_every_measure_equals_a_plain_loops_on_real_documents(section):
    texts = sample()
    measures = list(map(getattr(plain_rules, f"{section}_measures"), texts))
    assert {f"{section}.{rule}" for rule in measures[0]} == {key for key in BOUNDARIES if key.startswith(section)}
    for rule in measures[0]:
        values = np.array([one[rule] for one in measures])
        different = np.unique(values)
        threshold = different[(len(different) - 1) // 2].item()
        expected = values < threshold if rule.startswith("min_") else values > threshold
        dropped = filtered(texts, "en", **only(section, rule, value=threshold)).rejected
        found = {int(one.document.id): one.detail.split()[0] for one in dropped}
        assert found and found == {at: f"{values[at]:g}" for at in np.flatnonzero(expected)}, rule


def test_c4_leaves_what_a_plain_loop_leaves_of_real_documents():
    kept = {int(document.id): list(document) for document in filtered(sample(), "en", filters=["c4"]).kept}
    expected = {index: left for index, text in enumerate(sample()) if (left := plain_rules.c4_lines(text))}
    assert kept == expected and 20 < len(kept) < len(sample()) - 20


@pytest.mark.parametrize(
    ("text", "expected"),
    [  # as spaCy's English splits them
        ("“It's late,” he said (twice).", "“ It 's late , ” he said ( twice ) ."),
        ("Mr. J. Smith of the U.S. paid $3,000.50!", "Mr. J. Smith of the U.S. paid $ 3,000.50 !"),
        ("well-known cats/dogs 1914-18, AT&T", "well - known cats / dogs 1914 - 18 , AT&T"),
        ("so... yes--no -5 @name #tag", "so ... yes -- no -5 @name # tag"),
        ("one,two end.Next o'clock we’ll", "one , two end . Next o'clock we ’ll"),
        ("naïve\u00a0cafe\u0301 NASA. ***", "naïve cafe\u0301 NASA . * * *"),
    ],
)
def test_words_are_split_as_the_thresholds_assume(text, expected):
    assert plain_rules.split_words(text) == expected.split()


def test_a_verdict_does_not_depend_on_the_batch_whatever_the_characters():
    rng = random.Random(1)
    parts = [
        *"aZ9.-'’…,/{[]#\n\n \t\r\x00\x1c\x85\u2028\ud800\U0001f600中\u0301",
        "Mr",
        "s",
        "the ",
        "[1]",
        "So it is. ",
    ]
    texts = ["." + "".join(rng.choices(parts, k=rng.randrange(60))) for _ in range(60)]
    assert Words(texts).counts.tolist() == [len(plain_rules.split_words(text)) for text in texts]
    keys = {"gopher": GopherSettings(*[None] * 10), "c4": C4Settings(min_sentences=2, curly_bracket=False)}
    for name in SECTIONS:
        chosen = {"filters": [name]} | ({name: keys[name]} if name in keys else {})
        together = reasons(texts, "en", **chosen)
        assert together == [reasons([text], "en", **chosen)[0] for text in texts] and len(set(together)) > 1


def test_the_longest_and_most_repetitive_documents_are_judged():
    """A quadratic step would take hours on these."""
    texts = [unit * (250_000 // len(unit)) for unit in ("a", ".", "[1", "a.\n", "a b ")]
    assert all(reasons(texts, "en", **only("gopher", "max_repeated_10grams"))[3:])
    assert all(reasons(texts, "en", filters=["c4"])) and reasons(texts, "en", filters=["fineweb"]).count(None) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"filters": ["gofer"]}, "gofer is not known. Did you mean gopher?"),
        ({"filters": ["mine.py"]}, "write FILE.py:FUNCTION"),
        ({"filters": ["c4", "c4"]}, "has c4 twice"),
        ({"filters": ["c4"], "gopher": GopherSettings(min_words=None)}, "gopher.min_words is set.*Add gopher to"),
        ({"rule_languages": ["all"]}, "rule_languages is set"),
        ({"min_language_score": 0.9}, "Set keep_languages"),
        ({"filters": ["gopher"], "gopher": GopherSettings(max_words=10)}, "min_words=50 is above"),
        ({"filters": ["gopher"], "gopher": GopherSettings(stop_words=["der"])}, "stop_words has fewer"),
    ],
)
def test_keys_that_cannot_be_meant_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        chosen_filters(PreprocessSettings(**keys))
