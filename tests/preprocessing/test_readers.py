import bz2
import gzip
import json
import lzma
import random
import textwrap
from collections import Counter

import pyarrow as pa
import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing import corpus
from bertforge.preprocessing.readers import documents, json_lines
from bertforge.preprocessing.settings import CorpusSettings
from support.commands import shared_corpus

DOCUMENTS = [
    ["The café opened in May. Nobody came.", "It closed again. The owner moved to Nîmes."],
    ["Rivers run downhill. Most reach the sea.", "Some dry up. That is all."],
]
CLEAN = {
    "blocks": "\n\n".join("\n".join(document) for document in DOCUMENTS) + "\n",
    "jsonl": "".join(json.dumps({"id": 1, "text": "\n".join(one)}, ensure_ascii=False) + "\n" for one in DOCUMENTS),
    "wikiextractor": "".join('<doc id="1" title="A">\nA\n\n' + "\n".join(one) + "\n</doc>\n" for one in DOCUMENTS),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "latin-1": lambda text: text.encode("latin-1"),
    "blank lines around": lambda text: f"\n \n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


def read(path, span_bytes=None, kinds=None, **settings):
    size = path.stat().st_size
    step = span_bytes or size
    spans = [corpus.Span(path, 0, start, min(start + step, size)) for start in range(0, size, step)]
    kinds = Counter() if kinds is None else kinds
    return [document for span in spans for document in corpus.read_span(span, CorpusSettings(**settings), kinds)]


@pytest.fixture
def save(tmp_path):
    def write(content, name="corpus"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("layout", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved_and_divided(layout, saved_as, save):
    path = save(SAVED_AS[saved_as](CLEAN[layout]))
    for span_bytes in (None, 1, 7, 64):
        assert read(path, span_bytes) == DOCUMENTS


@pytest.mark.parametrize("seed", range(20))
def test_workers_that_share_a_file_read_each_document_once(seed, save):
    rng = random.Random(seed)
    text = "".join(rng.choice(["é word", "word.", "\n", "\r\n", "\n\n", "\n \n", " " * 90]) for _ in range(300))
    for layout in ("blocks", "lines"):
        assert read(save(text), rng.randrange(1, 200), format=layout) == read(save(text), format=layout)


def test_plain_layouts_are_told_apart(save):
    paragraphs = [paragraph for document in DOCUMENTS for paragraph in document]
    assert read(save("\n".join(paragraphs))) == [[paragraph] for paragraph in paragraphs]
    sentences = ["One sentence a line.", "There are no blank lines.", "So this is a single text."]
    assert read(save("\n".join(sentences))) == [sentences]
    unpunctuated = [[f"line {n} of document {document} has no full stop" for n in range(9)] for document in range(3)]
    assert read(save("\n\n".join(map("\n".join, unpunctuated)))) == unpunctuated
    long = " ".join(paragraphs * 3)
    book = read(save("\n\n".join([textwrap.fill(long, 70)] * 100)))
    assert len(book) == 3 and [paragraph for document in book for paragraph in document] == [long] * 100


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("gutenberg-en", {"format=book encoding=utf-8": 19, "format=book encoding=cp1252": 8}),
        ("german", {"format=book encoding=cp1252": 1}),
        ("bert-sample", {"format=blocks encoding=utf-8": 1}),
        ("web-jsonl", {"format=jsonl encoding=utf-8": 6}),
        ("enwiki-extracted-recent", {"format=wikiextractor encoding=utf-8": 6}),
    ],
)
def test_real_corpora_are_recognised(name, kinds):
    found = Counter()
    for path in corpus.find_files(CorpusSettings([str(shared_corpus(name))])):
        assert read(path, kinds=found)
    assert found == kinds


def test_wikiextractor_drops_titles_and_empty_articles_and_unescapes(save):
    text = '<doc id="1" title="R&amp;D">\nR&amp;D\n\n</doc>\n<doc id="2" title="B">\nB\nB\n1 &lt; 2 ?a&copy=1\n</doc>'
    assert read(save(text)) == [["B", "1 < 2 ?a&copy=1"]]


def test_json_fields_may_differ_in_case_be_null_or_hold_half_an_emoji(save):
    assert read(save('{"Text": "a \\ud83d"}\n{"text": null}\n{"text": "b"}')) == [["a"], ["b"]]


def test_a_huge_line_is_cut_between_words_and_nothing_is_lost(save):
    words = [f"w{index}" for index in range(150_000)]
    found = read(save(" ".join(words)), format="lines")
    assert len(found) > 3 and all(sum(map(len, one)) < 1.3 * documents.LONGEST_DOCUMENT for one in found)
    assert " ".join(paragraph for one in found for paragraph in one).split() == words


GOOD = '{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD * 40 + '{"text": "cut\n' + GOOD, "line 41: not valid JSON"),
        ("Exported on Monday\n" + GOOD * 3, "line 1: not valid JSON"),
        (GOOD + '{"id": "7", "body": "words"}', r'line 2: no "text" field \(found "id", "body"\). Set text_field=body'),
        (GOOD + '{"text": 5}', 'line 2: "text" is not a string'),
        (GOOD + "[1]", "line 2: expected an object"),
        (GOOD + "[" * 50_000, "line 2: the record is nested too deeply"),
        ("é é é é\n\n".encode() * 9 + b"caf\xe9", "line 19: byte 0xe9 is not valid utf-8"),
        ("Съешь же ещё этих мягких французских булок".encode("cp1251"), "encoding is unclear"),
        (
            "Zażółć gęślą jaźń, a potem wszyscy poszli do domu na obiad i na kawe".encode("cp1250"),
            "encoding is unclear",
        ),
        (bytes(range(256)), "binary file"),
        (CLEAN["wikiextractor"][:-8], "line 7: this <doc> has no </doc>"),
        (CLEAN["wikiextractor"] + "stray", "line 13: text outside"),
        *((SAVED_AS[kind](GOOD * 99)[:-9], "damaged or cut short") for kind in ("gzip", "bzip2", "xz", "zstd")),
        ('<mediawiki xmlns="x">', "Run WikiExtractor"),
        ('[\n {"text": "a"}\n]', "JSON array"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_input_is_named_by_file_and_line(content, message, save):
    path = save(content)
    for span_bytes in (None, 100):
        with pytest.raises(UserError, match=f"^{path}.*{message}"):
            read(path, span_bytes)


def test_an_unclear_encoding_can_be_named(save):
    assert read(save("Съешь же ещё".encode("cp1251")), encoding="windows-1251") == [["Съешь же ещё"]]


def test_an_endless_json_record_is_refused(save, monkeypatch):
    monkeypatch.setattr(json_lines, "LONGEST_RECORD", 100)
    with pytest.raises(UserError, match="line 2: the record is over the limit"):
        read(save(GOOD + json.dumps({"text": "x" * 200})))


def test_a_folder_leaves_out_hidden_files_and_the_jobs_own_output(tmp_path):
    for name in ("b.txt", "a/x [1].txt", ".git/config", ".DS_Store", "shards/manifest.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    given = [str(tmp_path), f"{tmp_path}/*.txt", f"{tmp_path}/a/x [1].txt"]
    assert corpus.find_files(CorpusSettings(given, f"{tmp_path}/shards")) == [
        tmp_path / "a/x [1].txt",
        tmp_path / "b.txt",
    ]
