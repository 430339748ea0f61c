import bz2
import csv
import gzip
import html
import io
import json
import lzma
import random
import textwrap
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing.corpus.languages import split_spaced_sentences
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.readers import documents, sections
from bertforge.preprocessing.readers.documents import cut_documents, text_of
from bertforge.preprocessing.settings import CorpusSettings
from support.corpora import read

DOCUMENTS = [
    ["The café opened in May. Nobody came.", "It closed again. The owner moved to Nîmes."],
    ["Rivers run downhill. Most reach the sea.", "Some dry up. That is all."],
]
TEXTS = ["\n".join(document) for document in DOCUMENTS]
RECORDS = [{"id": number, "body": text} for number, text in enumerate(TEXTS)]


def table(rows, separator=",", **options):
    written = io.StringIO()
    csv.writer(written, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return written.getvalue()


def dump(*pages):
    head = '<mediawiki xml:lang="de">\n<siteinfo><namespace key="6">Datei</namespace><namespace key="14">Kategorie'
    body = "".join(
        f"<page>\n<title>T</title><ns>{space}</ns><revision><text>{html.escape(text)}</text></revision>\n</page>\n"
        for space, text in pages
    )
    return f"{head}</namespace></siteinfo>\n{body}</mediawiki>\n"


def wet(*texts, end="\r\n", miscount=0):
    head = f"WARC/1.0{end}WARC-Type: conversion{end}Content-Length: "
    return "".join(f"{head}{len(text.encode()) + miscount}{end * 2}{text}{end * 2}" for text in texts)


CLEAN = {
    "json": json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "wrapped json": json.dumps({"version": 2, "data": RECORDS, "more": [1]}, ensure_ascii=False),
    "csv": table([["id", "text"], *enumerate(TEXTS)]),
    "mediawiki": dump(*((0, text) for text in TEXTS)),
    "wikitext": "".join(f" = Title = \n \n = = Part = = \n {text.replace('.', ' .')} \n" for text in TEXTS),
    "blocks": "\n\n".join("\n".join(document) for document in DOCUMENTS) + "\n",
    "jsonl": "".join(json.dumps({"id": 1, "text": "\n".join(one)}, ensure_ascii=False) + "\n" for one in DOCUMENTS),
    "wikiextractor": "".join('<doc id="1" title="A">\nA\n\n' + "\n".join(one) + "\n</doc>\n" for one in DOCUMENTS),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr cr lf": lambda text: text.replace("\n", "\r\r\n").encode(),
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


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("layout", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved_and_divided(layout, saved_as, save):
    path = save(SAVED_AS[saved_as](CLEAN[layout]))
    for section_size in (None, 90):
        assert read(path, section_size) == DOCUMENTS


@pytest.mark.parametrize(
    "content",
    [
        *(table([["id", "Text"], *enumerate(TEXTS)], separator) for separator in ";\t|"),
        table([["id", "text"], *enumerate(TEXTS)], quoting=csv.QUOTE_ALL),
        "sep=;\n" + table([["id", "text"], *enumerate(TEXTS)], ";"),
        table([["My export", "", ""], [], ["id", "text", ""], [0, TEXTS[0], ""], ["", "", ""], [1, TEXTS[1], ""]]),
        "Saved on Monday, by hand\n\n" + table([["nr", "inhalt"], *enumerate(TEXTS)], ";"),
        table([["id", "text"], [0, TEXTS[0]], ["id", "text"], [1, TEXTS[1]]]),
        table(enumerate(TEXTS)),
        table([["text"], *zip(TEXTS)]),
        table(zip(TEXTS)),
    ],
)
def test_a_table_reads_the_same_however_a_spreadsheet_saved_it(content, save):
    assert read(save(content, "corpus.csv")) == DOCUMENTS


@pytest.mark.parametrize("saved_as", ["clean", "gzip", "zstd"])
@pytest.mark.parametrize("end", ["\r\n", "\n"])
def test_a_wet_record_goes_by_its_length_even_if_it_quotes_a_header(end, saved_as, save):
    quoting = "A record opens so:\nWARC/1.0\nWARC-Type: response\nContent-Length: 5"
    path = save(SAVED_AS[saved_as](wet(TEXTS[0], quoting, TEXTS[1], end=end)))
    for section_size in (None, 90):
        assert read(path, section_size) == [DOCUMENTS[0], quoting.split("\n"), DOCUMENTS[1]]


def test_zstd_is_read_with_the_longest_window(save):
    import zstandard

    options = zstandard.ZstdCompressionParameters(window_log=31, write_content_size=False)
    packer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    packed = packer.compress(CLEAN["jsonl"].encode()) + packer.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 2**31
    assert read(save(packed)) == DOCUMENTS


def test_quotes_in_a_tsv_are_ordinary_unless_a_spreadsheet_wrote_them(save):
    texts = ['"Go on, he said.', "Nothing in between.", 'It was five inches: 5"']
    assert read(save("".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))) == [[text] for text in texts]
    assert read(save(table(enumerate(texts), "\t"))) == [[text] for text in texts]


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
@pytest.mark.parametrize("writer", [pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_parquet_and_arrow_are_known_by_content_and_named_when_cut_short(writer, packed, save):
    rows, sink = pa.Table.from_pylist(RECORDS), io.BytesIO()
    with writer(sink, rows.schema) as file:
        file.write_table(rows)
    assert read(save(packed(sink.getvalue()))) == DOCUMENTS
    with pytest.raises(UserError, match="row 1: the file is damaged or cut short"):
        read(save(packed(sink.getvalue()[:-30])))


def test_a_dump_gives_the_prose_of_its_articles(save):
    text = """{{Infobox|a={{b}}}}
'''Ulm''' ({{IPA|x}}) lies on the [[Danube|river]]s,<ref>A. B.</ref> {{convert|5|km}} on.
[[Datei:Ulm|mini|A [[view]]]]\n== Past ==\n{| class="x"\n| a <b>cell\n|}\n* It is [http://a.b old]&nbsp;too.<!-- no -->
[[Kategorie:Stadt]] [[fr:Ulm]]\nBroken {{markup here"""
    dropped = Counter()
    found = read(save(dump((0, text), (1, "Talk."), (0, "#WEITERLEITUNG [[Ulm]]"))), dropped=dropped)
    assert found == [["Ulm lies on the rivers, 5 km on.", "It is old too."]]
    assert dropped == {"redirects": 1, "pages that are not articles": 1}


def test_joined_gutenberg_books_lose_header_and_licence_also_in_a_record(save):
    book = (
        "The Project Gutenberg EBook of X\n\nTerms.\n\n*** START OF THIS PROJECT GUTENBERG EBOOK X ***\n\n"
        "Produced by Someone\n\nIt was a _dark_\nnight.\n\nEnd of Project Gutenberg's X\n\nLicence.\n\n"
    )
    assert read(save(book * 2)) == [["It was a dark night."] * 2]
    assert read(save(json.dumps({"text": book}))) == [["It was a dark night."]]


@pytest.mark.parametrize("seed", range(20))
def test_sections_hold_each_word_once(seed, save):
    rng = random.Random(seed)
    text = "".join(rng.choice(["é word ", "word. ", "\n", "\r\n", "\n\n", "\n \n", " " * 90]) for _ in range(300))
    for layout in ("blocks", "lines", "book"):
        found = read(save(text), rng.randrange(20, 200), format=layout)
        assert " ".join(paragraph for one in found for paragraph in one).split() == text.split()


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


def test_wikiextractor_drops_titles_and_empty_articles_and_unescapes(save):
    text = '<doc id="1" title="R&amp;D">\nR&amp;D\n\n</doc>\n<doc id="2" title="B">\nB\nB\n1 &lt; 2 ?a&copy=1\n</doc>'
    assert read(save(text)) == [["B", "1 < 2 ?a&copy=1"]]
    assert read(save('{"id": "1", "url": "u", "title": "B", "text": "B\\n\\n1 &lt; 2"}')) == [["1 < 2"]]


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
        (
            "Съешь же ещё этих мягких французских булок".encode("cp1251"),
            "line 1: byte 0x.. is not valid utf-8.*encoding=cp1250, cp1251",
        ),
        (
            "Zażółć gęślą jaźń, a potem wszyscy poszli do domu na obiad i na kawe".encode("cp1250"),
            "line 1: byte 0x.. is not valid utf-8.*encoding=cp1250, cp1251",
        ),
        (bytes(range(256)), "binary file"),
        (CLEAN["wikiextractor"][:-8], "line 7: this <doc> has no </doc>"),
        (CLEAN["wikiextractor"] + "stray", "line 13: text outside"),
        *((SAVED_AS[kind](GOOD * 99)[:-9], "damaged or cut short") for kind in ("gzip", "bzip2", "xz", "zstd")),
        (CLEAN["mediawiki"][:-40], "line 7: this page is not well-formed"),
        (CLEAN["mediawiki"][:-13], "line 11: the dump ends before"),
        ('<!DOCTYPE m [\n<!ENTITY a "aaa">]>' + CLEAN["mediawiki"], "line 2: XML entities are not expanded"),
        (CLEAN["mediawiki"].replace("Rivers", "&a;"), "line 7: .*undefined entity"),
        ('<?xml version="1.0"?><rss><p>Hello</p></rss>', "XML or HTML"),
        (wet(*TEXTS)[:-30], "record 2: it is cut short"),
        (wet(TEXTS[0], miscount=-2) + wet(TEXTS[1]), "record 1: it does not end where its Content-Length says"),
        ('[\n {"text": "a"},\n {"text": oops}]', "line 3: not valid JSON"),
        ('[\n {"text": "a"},\n {"text": "b"}', "line 3: not valid JSON"),
        ("id,text\n" + "1,a b\n" * 30 + "2,a, b\n", "line 32: the row has 3 cells, not 2"),
        ("id,text\n" + "1,a b\n" * 30 + '2,"a b\n', "line 32: the row is broken"),
        (r"{\rtf1\ansi Some words.\par}", "this is RTF"),
        ("<section>\n<p>One text.</p>\n<p>And more.</p>\n</section>", "XML or HTML"),
        (b"PK\x03\x04abc", "list of members cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_input_is_named_by_file_and_line(content, message, save):
    path = save(content)
    for section_size in (None, 100):
        with pytest.raises(UserError, match=f"^{path}.*{message}"):
            read(path, section_size)
        read(path, section_size, dropped := Counter(), skip_bad=True)
        assert dropped[sections.BROKEN_RECORDS] + dropped[sections.BROKEN_FILES] == 1


def test_an_archive_cannot_expand_without_bound(save):
    with pytest.raises(UserError, match="expands over 500 times"):
        read(save(gzip.compress(b"a" * (1 << 20)) * 100))


def test_an_unclear_encoding_can_be_named(save):
    assert read(save("Съешь же ещё".encode("cp1251")), encoding="windows-1251") == [["Съешь же ещё"]]


def test_an_endless_json_record_is_refused(save, monkeypatch):
    monkeypatch.setattr(sections, "LONGEST_RECORD", 100)
    path = save(GOOD + json.dumps({"text": "x" * 500}) + "\n" + GOOD)
    with pytest.raises(UserError, match="line 2: the record is over the limit"):
        read(path, 30)
    assert read(path, 30, skip_bad=True) == [["fine"]] * 2


def test_a_folder_leaves_out_hidden_files_companions_and_the_jobs_own_output(tmp_path):
    companions = ["README.md", "enwiki-md5sums.txt", "enwiki-pages-articles-multistream-index.txt.bz2"]
    for name in ("b.txt", "a/x [1].txt", ".git/config", ".DS_Store", "shards/report.txt", *companions):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    given = [str(tmp_path), f"{tmp_path}/*.txt", f"{tmp_path}/a/x [1].txt"]
    found = find_corpus(CorpusSettings(given, f"{tmp_path}/shards"))
    assert [file.path for file in found.files] == [tmp_path / "a/x [1].txt", tmp_path / "b.txt"]
    assert [path.name for path in found.passed_over] == companions
    assert len(find_corpus(CorpusSettings([f"{tmp_path}/README.md"], "out")).files) == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_document_keeps_the_white_space_between_its_paragraphs(seed):
    rng = random.Random(seed)
    for _ in range(200):
        text = "".join(rng.choices(["a", "b c.", " ", "\t", "\n", "\n", "\xa0"], k=rng.randrange(14)))
        (document,) = cut_documents(text.split("\n"))
        assert text_of(document) == text.strip() == "".join(split_spaced_sentences(document, "en"))
        assert document == [line.strip() for line in text.split("\n") if line.strip()]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("blocks", "One.\n  Two. \nThree.\n\nFour.", ["One.\n  Two. \nThree.", "Four."]),
        ("book", "One.\n\n\tTwo.\n", ["One.\n\n\tTwo."]),
        ("wikitext", " = T = \n \n One . \n \n = = H = = \n \n Two . \n", ["One.\nTwo."]),
        ("csv", 'text\n"One.\n\n  Two."\n', ["One.\n\n  Two."]),
    ],
)
def test_each_format_keeps_its_texts_own_spacing(name, text, expected, line_end, save):
    assert list(map(text_of, read(save(text.replace("\n", line_end)), format=name))) == expected
