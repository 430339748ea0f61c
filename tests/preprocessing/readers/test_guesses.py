"""What the readers work out for themselves: where the text lies, how it is laid out, and what to change in it."""

import gzip
import json
import random
import textwrap
from collections import Counter

import pandas
import pytest

from bertforge.files.errors import UnclearError
from bertforge.files.text import TextFile
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.readers.sections import BROKEN_FILES, BROKEN_RECORDS
from bertforge.preprocessing.settings import CleanSettings, CorpusSettings
from support.corpora import prose, read

TEXTS = [prose(random.Random(seed), 4) for seed in range(6)]
EACH_ALONE = [[text] for text in TEXTS]
POSTS = [{"slug": f"p{at}", "story": text} for at, text in enumerate(TEXTS)]
EDITORS = [{"name": f"Editor Number {at}"} for at in range(3)]
FRAME = pandas.DataFrame(POSTS)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        {"train": POSTS[:3], "dev": POSTS[3:5], "test": POSTS[5:]},
        {"editors": EDITORS, "posts": POSTS},
        {"about": {"site": "A small blog"}, "hits": {"total": 6, "found": POSTS}},
        {post["slug"]: post for post in POSTS},
        {"stories": TEXTS},
        {"content": "short stories", "posts": POSTS},
        {"first": TEXTS[:4], "second": TEXTS[4:], "note": "made by a script"},
        FRAME.to_dict("list"),
        *(json.loads(FRAME.to_json(orient=orient)) for orient in ("columns", "index", "split", "table", "values")),
    ],
)
def test_records_are_found_wherever_they_lie_in_a_json_document(document, indent, save):
    assert read(save(json.dumps(document, indent=indent), "a.json")) == EACH_ALONE


@pytest.mark.parametrize("around", [{"editors": EDITORS}, {"facts": {"title": "Tide tables", "year": 1999}}])
@pytest.mark.parametrize("name", ["text", "story"])
def test_one_article_is_not_taken_for_the_list_in_it(name, around, save):
    assert read(save(json.dumps({**around, name: TEXTS[0]}, indent=1))) == [[TEXTS[0]]]


def test_long_lists_of_different_lengths_are_no_columns(save):
    assert read(save(json.dumps({"praise": TEXTS * 30, "blame": TEXTS * 20}))) == EACH_ALONE * 50


def test_other_lists_are_counted_and_can_be_asked_for(save):
    path = save(json.dumps({"editors": EDITORS, "posts": POSTS}))
    read(path, dropped=(dropped := Counter()))
    assert dropped == {'entries of "editors"': 3}
    assert read(path, text_field="editors.name") == [[editor["name"]] for editor in EDITORS]
    assert read(path, text_field="posts.story") == EACH_ALONE


def test_a_path_goes_through_lists(save):
    turns = [{"from": "human", "value": text} for text in TEXTS[:3]]
    path = save(lines([{"topic": "boats and tides", "turns": turns, "notes": [{"value": "See the map."}]}] * 2))
    assert read(path) == read(path, text_field="Turns.value") == [TEXTS[:3]] * 2
    assert read(path, text_field="topic+notes.value") == [["boats and tides", "See the map."]] * 2


def test_a_line_may_be_a_bare_string(save):
    assert read(save(lines(TEXTS), "a.jsonl")) == EACH_ALONE


@pytest.mark.parametrize(
    "record", [{"ask": TEXTS[0], "reply": TEXTS[1]}, {"text": "A short teaser here.", "page": " ".join(TEXTS)}]
)
def test_two_fields_of_prose_are_asked_about_even_with_skip_bad(record, save):
    path, (first, second) = save(lines([record] * 3)), record
    with pytest.raises(UnclearError, match=f'(?=.*"{first}")(?=.*"{second}").*Set text_field='):
        read(path, skip_bad=True)
    assert read(path, text_field=first) == [[record[first]]] * 3


@pytest.mark.parametrize("header", ["", "text\n", "remarks\n"])
def test_a_column_of_prose_is_not_cut_at_its_commas(header, save):
    rows = [text.replace(" ", ", ", 1).replace("A, ", "A ").replace(".", ", they say.", 1) for text in TEXTS]
    assert read(save(header + "\n".join(rows), "a.csv")) == [[row] for row in rows]


def test_a_separator_and_a_header_can_be_named(save):
    path = save("\n".join(f"{at};{text}" for at, text in enumerate(TEXTS)), "a.csv")
    assert read(path) == EACH_ALONE
    assert read(path, header="2") == EACH_ALONE[2:]
    assert read(path, separator="none") == [[f"{at};{text}"] for at, text in enumerate(TEXTS)]


def test_backslashes_stay_unless_they_are_stored_line_breaks(save):
    for tail in (r" So $\nabla \tau \neq \rho$.", r" It is in C:\new\reports\today.", r' Call printf("done\n").'):
        assert read(save(lines({"text": text + tail} for text in TEXTS))) == [[text + tail] for text in TEXTS]
    path = save(lines({"text": rf"{text}\nMore.\nThe end, with $\theta$."} for text in TEXTS))
    assert read(path, changed=(changed := Counter())) == [[text, "More.", r"The end, with $\theta$."] for text in TEXTS]
    assert changed == {"escapes": 6}


BOOK = "*** START OF THE PROJECT GUTENBERG EBOOK TIDES ***\n\nIt was _late_.\n"
LEFTOVERS = "__TOC__\nUlm (, ) lies low.&lt;ref name=a&gt;B.&lt;/ref&gt; R&amp;amp;D formula_7"
EXTRACTED = f'<doc id="3" title="Ulm">\nUlm\n{LEFTOVERS}\n</doc>'
WRAPPED = textwrap.fill(" ".join(TEXTS), 60)


@pytest.mark.parametrize(
    ("key", "content", "cleaned", "kept"),
    [
        ("letters", "It wasnâ€™t far.", "It wasn’t far.", "â€™"),
        ("escapes", lines([{"text": r"One.\nTwo."}] * 3), "One. Two. " * 3, r"One.\nTwo."),
        ("gutenberg", BOOK, "It was late.", "GUTENBERG EBOOK TIDES *** It was _late_."),
        ("wiki", EXTRACTED, "Ulm lies low. R&D", "Ulm __TOC__ Ulm (, ) lies low.&lt;ref"),
        (
            "wiki",
            " = Ulm = \n It is low @-@ lying , and <unk> . \n",
            "It is low-lying, and .",
            "low @-@ lying , and <unk> .",
        ),
    ],
)
def test_each_change_is_counted_and_can_be_turned_off(key, content, cleaned, kept, save):
    def words(**options):
        documents = read(save(content), changed=(changed := Counter()), **options)
        return " ".join(word for document in documents for paragraph in document for word in paragraph.split()), changed

    text, changed = words()
    assert text == cleaned.strip() and changed[key]
    text, changed = words(clean=CleanSettings(**{key: False}))
    assert kept in text and not changed[key]


def test_joining_wrapped_lines_can_be_turned_off(save):
    assert read(save(WRAPPED)) == [[" ".join(TEXTS)]]
    assert read(save(WRAPPED), clean=CleanSettings(wrapping=False)) == [WRAPPED.split("\n")]


@pytest.mark.parametrize("case", [str, str.lower, str.upper])
@pytest.mark.parametrize("title", ["", "Collected notes\n\n", "Collected notes\nSaved in May\n\n\n"])
def test_letter_case_and_a_title_leave_the_layout_alone(case, title, save):
    def documents(content):
        return [own for one in read(save(case(title + content))) if (own := [p for p in one if len(p) > 40])]

    assert documents("\n".join(TEXTS)) == [[case(text)] for text in TEXTS]
    assert documents("\n\n".join(["\n".join(TEXTS[:3])] * 2)) == [list(map(case, TEXTS[:3]))] * 2
    assert documents("\n\n".join([WRAPPED] * 3)) == [[case(" ".join(TEXTS))] * 3]


def test_a_stray_empty_line_among_whole_articles_parts_nothing(save):
    articles = [prose(random.Random(seed), 80) for seed in range(8)]
    assert read(save("\n".join([*articles[:3], "", *articles[3:]]))) == [[article] for article in articles]


@pytest.mark.parametrize(
    "markdown",
    ["<!-- draft -->\n# Tides\n", '<img src="a.png">\n', "| text | id |\n| --- | --- |\n" + "| a b | 1 |\n" * 30],
)
def test_markdown_is_text_whatever_it_opens_with(markdown, save):
    content = f"{markdown}\n" + "\n\n".join(TEXTS)
    assert [paragraph for one in read(save(content, "a.md")) for paragraph in one] == [
        *filter(None, content.split("\n"))
    ]


def test_windows_1252_is_read_and_the_guess_is_shown(save):
    path = save("\n".join(f"{text} Seawall® – € 5 • ¡sí!" for text in TEXTS).encode("cp1252"))
    assert read(path) == [[f"{text} Seawall® – € 5 • ¡sí!"] for text in TEXTS]
    assert 'As cp1252 it has "Seawall®", "–", "€"' in TextFile(path).doubt()
    assert not TextFile(path, "cp1252").doubt() and not TextFile(save("é")).doubt()


@pytest.mark.parametrize("seed", range(30))
def test_utf_8_is_never_taken_for_another_encoding(seed, save):
    rng = random.Random(seed)
    content = "".join(f"{prose(rng, rng.randrange(3))};{rng.choice('−±°→✓★Ω½ő')}3\n" for _ in range(rng.choice([2, 9])))
    assert TextFile(save(content)).encoding == TextFile(save(content.encode() + b"caf\xe9")).encoding == "utf-8"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("shift", range(3))
def test_a_long_file_is_judged_by_a_sample_that_ends_between_characters(shift, encoding, save, monkeypatch):
    monkeypatch.setattr("bertforge.files.text._SAMPLE_BYTES", 4096)
    content = "x" * shift + "海辺の町 and the sea 😀\n" * 9000
    assert "".join(TextFile(save(content.encode(encoding))).blocks()).lstrip("\ufeff") == content


def test_skip_bad_keeps_what_comes_before_the_damage_and_parts_no_document(save):
    rng = random.Random(0)
    texts = [prose(rng) + f" {rng.random()}" for _ in range(30_000)]
    packed = gzip.compress(lines({"text": text} for text in texts).encode(), 1)
    found = read(save(packed[: len(packed) // 2]), dropped=(dropped := Counter()), skip_bad=True)
    assert len(found) > 11_000 and found == [[text] for text in texts[: len(found)]] and dropped == {BROKEN_FILES: 1}

    path = save(b"One line.\nA b\xe9d line.\nAnother.\n\nThe next.")
    found = read(path, dropped=(dropped := Counter()), skip_bad=True, encoding="utf-8")
    assert found == [["One line.", "Another."], ["The next."]] and dropped == {BROKEN_RECORDS: 1}


@pytest.mark.parametrize(
    "pattern", ["notice_{}.txt", "licence-{:02}.txt", "{}/notice.txt", "{}/index.txt", "{}/README.md"]
)
def test_a_series_of_files_is_the_corpus_whatever_they_are_called(pattern, tmp_path):
    for name in [*map(pattern.format, range(5, 15)), "CITATION.cff"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    found = find_corpus(CorpusSettings([str(tmp_path)], "out"))
    assert len(found.files) == 10 and [path.name for path in found.passed_over] == ["CITATION.cff"]
