"""Zip and tar archives, the ids of documents, and reading from a store."""

import gzip
import io
import json
import random
import struct
import tarfile
import zipfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from bertforge.files import archives, stores
from bertforge.files.errors import StoreError, UnclearError, UserError
from bertforge.preprocessing.corpus.sources import find_corpus
from bertforge.preprocessing.readers.archives import reading
from bertforge.preprocessing.readers.documents import LONGEST_ID, id_of, text_of, url_of
from bertforge.preprocessing.readers.formats import cut_file, parse_section
from bertforge.preprocessing.readers.sections import BINARY_FILES, BROKEN_FILES, ReadOptions
from bertforge.preprocessing.settings import CorpusSettings
from support.corpora import prose, read
from support.crawls import HTML, record_id, response, warc_record, web_page

RNG = random.Random(0)
TEXTS = [prose(RNG) for _ in range(400)]


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def tarred(members, compression="", others=()):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in members.items():
            info, content = tarfile.TarInfo(name), content.encode() if isinstance(content, str) else content
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
        for kind in others:
            info = tarfile.TarInfo(f"other{kind.decode()}.txt")
            info.type, info.linkname = kind, "a.txt"
            archive.addfile(info)
    return packed.getvalue()


def parquet(compression="snappy", **columns):
    pq.write_table(pa.table(columns), packed := io.BytesIO(), compression=compression)
    return packed.getvalue()


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


FILES = {
    "a/café.txt": "The café opened in May. It closed again, and the owner moved to Nîmes.".encode("cp1252"),
    "a/wide.txt": "\r\n".join(TEXTS[:9]).encode("utf-16"),
    "b.jsonl.gz": gzip.compress(json_lines(*({"body": text} for text in TEXTS[9:200])).encode()),
    "c.json": json.dumps({"data": [{"text": text} for text in TEXTS[200:300]]}).encode(),
    "d.parquet": parquet(text=TEXTS[300:390]),
    "e.html": web_page(TEXTS[390]).encode(),
    "f.warc.zst": zstandard.compress(warc_record("response", response(web_page(TEXTS[391]).encode(), HTML))),
    "README.md": b"About this corpus.",
    ".git/config": b"Some settings.",
    "SHA256SUMS": b"0 a",
}
PACKED_AS = {
    "zip": zipped,
    "zip with bzip2": lambda members: zipped(members, zipfile.ZIP_BZIP2),
    "zip with lzma": lambda members: zipped(members, zipfile.ZIP_LZMA),
    "zip.gz": lambda members: gzip.compress(zipped(members)),
    "tar": tarred,
    **{f"tar.{kind}": lambda members, kind=kind: tarred(members, kind) for kind in ("gz", "bz2", "xz")},
    "tar.zst": lambda members: zstandard.compress(tarred(members)),
    "joined tars": lambda members: b"".join(tarred({name: one}, "gz") for name, one in members.items()),
    "zip in tar": lambda members: tarred({"inner.zip": zipped(members)}, "gz"),
    "tar in zip": lambda members: zipped({"inner.tar.gz": tarred(members, "gz")}),
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    zipfile.ZipFile(io.BytesIO(zipped(FILES))).extractall(folder)
    files = find_corpus(CorpusSettings(input=[str(folder)], out="nowhere")).files
    return [text_of(document) for file in files for document in read(file.path)]


@pytest.mark.parametrize("way", PACKED_AS)
def test_an_archive_gives_the_text_of_its_unpacked_folder(way, unpacked, save, monkeypatch):
    path = save(PACKED_AS[way](FILES))
    small = read(path, dropped=(dropped := Counter()))
    assert list(map(text_of, small)) == unpacked and len(unpacked) == 393
    assert dropped == {reading.COMPANIONS: 2, reading.HIDDEN: 1}
    monkeypatch.setattr(archives, "_HEAD", 1)  # so that members are large in every way
    monkeypatch.setattr(archives, "_BLOCK", 1024)
    monkeypatch.setattr("bertforge.files.text._SAMPLE_BYTES", 1024)
    large = read(path, 500)
    assert list(map(text_of, large)) == unpacked and list(map(id_of, large)) == list(map(id_of, small))


def test_what_is_no_text_is_passed_over_and_counted(save):
    document = zipped({"[Content_Types].xml": "<a/>", "word/document.xml": "<w>Words</w>"})
    members = {"/../a.txt": TEXTS[0], "__MACOSX/._a.txt": "x", "b.png": "x", "c": bytes(range(256)), "d": "%PDF-1.4"}
    members |= {"e.docx": document, "f": document, "g.txt": "", "h.css": "p {}"}
    path = save(tarred(members, others=[tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.CHRTYPE, tarfile.DIRTYPE]))
    for options in ({}, {"encoding": "latin-1"}):
        (found,) = read(path, dropped=(dropped := Counter()), **options)
        assert (found, id_of(found)) == ([TEXTS[0]], "a.txt")
        assert dropped == {reading.HIDDEN: 1, BINARY_FILES: 5, reading.EMPTY: 1, reading.STYLES: 1, reading.LINKS: 3}
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(UserError, match="an Office document or an e-book"):
        read(save(document))


def test_many_notes_are_the_corpus_and_supplements_are_not(save):
    assert len(read(save(zipped({f"{number}/index.txt": TEXTS[number] for number in range(4)})))) == 4
    article = f"<article><front/><body><p>{TEXTS[0]}</p></body></article>"
    package = save(tarred({"PMC12/a.nxml": article, "PMC12/s1.csv": "1,2\n3,4"}, "gz"), "PMC12.tar.gz")
    assert read(package, dropped=(dropped := Counter())) == [[TEXTS[0]]] and dropped == {reading.SUPPLEMENTS: 1}


def test_small_members_share_sections(save):
    path = save(tarred({f"{number}.txt": text for number, text in enumerate(TEXTS)}))
    assert [len(section.packed) for section in cut_file(path, ReadOptions())] == [400]


def _patched(content, at, value):
    return content[:at] + value + content[at + len(value) :]


THREE = {"a.txt": TEXTS[0], "b.txt": TEXTS[1], "c.txt": TEXTS[2]}
ZIP, TAR = zipped(THREE, zipfile.ZIP_STORED), tarred(THREE)
ENTRY = ZIP.rindex(b"b.txt") - 46  # in the list of members
NOISE = RNG.randbytes(200_000).hex()
DAMAGED = {
    "a wrong checksum": (_patched(ZIP, ZIP.index(b"b.txt") + 9, b"?"), "member b.txt: the archive is damaged", 2),
    "encrypted": (_patched(ZIP, ENTRY + 8, b"\1"), "member b.txt: it is encrypted", 2),
    "deflate64": (_patched(ZIP, ENTRY + 10, b"\x09"), r"member b.txt: its compression \(method 9\)", 2),
    "overlapping": (_patched(ZIP, ENTRY + 42, struct.pack("<I", 0)), "member b.txt: .*overlaps", 0),
    "a zip cut short": (ZIP[:-30], "its list of members cannot be read", 0),
    "cut in a member": (TAR[: 3 * 512 + 20], "member b.txt: .*ends within this member", 1),
    "cut between members": (TAR[: 4 * 512], "after member b.txt: .*a header is wrong or missing", 2),
    "a bad header": (_patched(TAR, 4 * 512, b"?"), "after member b.txt: .*a header is wrong", 2),
    "a tar.gz cut short": (tarred(THREE | {"d.txt": NOISE}, "gz")[:-9000], "member d.txt: the archive is damaged", 3),
    "no gzip checksum": (gzip.compress(TAR + bytes(200_000))[:-4], "the archive is damaged", 3),
    "a damaged member": (tarred({"z.gz": gzip.compress(b"text")[:-9]} | THREE), "member z.gz, line 1: the archive", 3),
    "a member of zeros": (zipped({"z.txt": bytes(99)} | THREE), "member z.txt: this is a binary file", 3),
    "other XML": (zipped({"z.xml": "<a><b>Words</b></a>"} | THREE), "member z.xml: this is XML", 3),
    "an endless name": (tarred(THREE | {"d" * 99_000: "a"}), "a header is too long", 3),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_damage_names_the_member_and_is_counted_once(damage, save):
    content, message, kept = DAMAGED[damage]
    path = save(content)
    with pytest.raises(UserError, match=f"^{path}.*{message}"):
        read(path)
    assert len(read(path, dropped=(dropped := Counter()), skip_bad=True)) == kept
    assert dropped == {BROKEN_FILES: 1}


def test_mangled_archives_give_documents_or_a_users_error(save):
    rng = random.Random(2)
    for whole in [zipped(THREE), zipped(THREE, zipfile.ZIP_BZIP2), tarred({"é" * 99: TEXTS[0]} | THREE)[:4096]] * 100:
        content = _patched(whole, rng.randrange(4, len(whole)), rng.randbytes(rng.choice([1, 4])))
        assert read(save(content), dropped=(dropped := Counter()), skip_bad=True) or dropped


def test_growth_and_nesting_are_limited_for_the_whole_archive(save, monkeypatch):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED", 1 << 20)
    blank = b" " * 900_000
    inner = zipped({f"{number}.gz": gzip.compress(blank) for number in range(9)})
    for content in (zipped({"a": blank * 2}), zipped({"a": blank * 9}, zipfile.ZIP_BZIP2), zipped({"a.zip": inner})):
        with pytest.raises(UserError, match=r"member .*expands over 500 times"):
            read(save(content))
        read(save(content), dropped=(dropped := Counter()), skip_bad=True)
        assert dropped[BROKEN_FILES] == 1
    content = ZIP
    for _ in range(3):
        content = zipped({"a.zip": content})
    assert id_of(read(save(content))[0]) == "a.zip/a.zip/a.zip/a.txt"
    with pytest.raises(UserError, match="nested over 4 deep"):
        read(save(zipped({"a.zip": content})))


def test_a_members_guessed_field_is_questioned_as_a_files_is(save):
    records = [{"teaser": "Two words"}] * 100 + [{"teaser": "Two words", "body": text} for text in TEXTS]
    with pytest.raises(UnclearError, match=r"member a\.jsonl: it is unclear which field"):
        read(save(zipped({"a.jsonl": json_lines(*records)})), skip_bad=True)


ONE, TWO = TEXTS[:2]
URL = "https://site.example/a"
IDS = {
    "jsonl": (json_lines({"id": 7, "text": ONE, "metadata": {"url": URL}}, {"text": TWO}), ["7", "line 2"], URL),
    "json": (json.dumps([{"text": ONE}, {"text": TWO}]), ["record 1", "record 2"], ""),
    "csv": (f"ID,URL,text\nx,{URL},{ONE}\n,,{TWO}\n", ["x", "line 3"], URL),
    "parquet": (parquet(id=[5, None], url=[URL, ""], text=[ONE, TWO]), ["5", "row 2"], URL),
    "blocks": (f"\n{ONE}\n{ONE}\n\n\n{TWO}\n", ["line 2", "line 6"], ""),
    "lines": (f"{ONE}\n{TWO}\n", ["line 1", "line 2"], ""),
    "wikiextractor": (f'<doc id="1" url="{URL}" title="A &amp; B">\n{ONE}\n</doc>\n', ["A & B"], URL),
    "wikitext": (f" = A = \n {ONE} A @-@ a\n = B = \n {TWO}\n", ["A", "B"], ""),
    "mediawiki": (
        "<mediawiki><base>https://de.wikipedia.org/wiki/Start</base>"
        f"<page><title>A b</title><revision><text>{ONE}</text></revision></page></mediawiki>",
        ["A b"],
        "https://de.wikipedia.org/wiki/A_b",
    ),
    "wet": (
        f"WARC/1.0\nWARC-Type: conversion\nWARC-Record-ID: <urn:a>\nWARC-Target-URI: {URL}\nContent-Length: 1\n\na",
        ["urn:a"],
        URL,
    ),
    "zip": (
        zipped({"a/b.txt": f"{ONE}\n{TWO}", "c.jsonl": json_lines({"id": "x", "text": ONE})}),
        ["a/b.txt", "a/b.txt, line 2", "x"],
        "",
    ),
}


@pytest.mark.parametrize("kind", IDS)
def test_a_document_has_its_records_id_or_else_its_place(kind, save):
    content, ids, url = IDS[kind]
    documents = read(save(content))
    assert (list(map(id_of, documents)), url_of(documents[0])) == (ids, url)


@pytest.mark.parametrize("layout", ["book", "lines", "blocks"])
@pytest.mark.parametrize("between", [" ", "\n", "\n\n"])
def test_the_parts_of_a_text_that_was_cut_are_told_apart(layout, between, save):
    ids = list(map(id_of, read(save(between.join(TEXTS)), 1000, format=layout, chapter=300)))
    assert len(set(ids)) == len(ids) > 20 and all(ids)


def test_what_is_left_out_is_named_too(save):
    crawl = warc_record("response", response(b"", HTML, status="404 Gone"), 1)
    members = {"a.png": "x", "b.jsonl": json_lines({"text": ONE}, {"id": "x", "text": " "}) + "{oops", "c.warc": crawl}
    (section,) = cut_file(save(zipped(members)), options := ReadOptions(skip_bad=True))
    parse_section(section, options)
    assert [one[1:] for one in section.left_out] == [
        *(("a.png", ""), ("b.jsonl, line 3", ""), ("x", "")),
        (record_id(1), "https://site1.example/page/1"),
    ]
    assert Counter(one[0] for one in section.left_out) == +section.dropped


def test_an_id_is_short_and_valid(save):
    records = [{"id": id, "text": ONE} for id in ("a" * 999 + "1", "a" * 999 + "2", "half \ud83d", {"a": 1})]
    ids = list(map(id_of, read(save(json_lines(*records)))))
    assert len(set(ids)) == 4 and all(0 < len(id.encode()) <= LONGEST_ID for id in ids)


def in_store(s3, content):
    s3.put(url := f"{s3.bucket()}/corpus", content)
    s3.requests.clear()
    return stores.locate(url, "input")


LONG = [RNG.randbytes(400).hex() + " a b" for _ in range(1100)]
PAGES = b"".join(warc_record("response", response(b"<p>" + text.encode(), HTML)) for text in LONG)
STORED = {
    "jsonl.gz": lambda: gzip.compress(json_lines(*({"text": text} for text in LONG)).encode(), 1),
    "parquet": lambda: parquet(text=LONG),
    "warc": lambda: PAGES,
    "zip": lambda: zipped({"a.txt": "\n".join(LONG)}),
    "tar.gz": lambda: gzip.compress(tarred({"a.txt": "\n".join(LONG)}), 1),
}


@pytest.mark.parametrize("kind", STORED)
def test_a_store_is_read_in_few_requests_and_its_faults_are_never_skipped(kind, s3, save):
    url = in_store(s3, content := STORED[kind]())
    assert read(url, scratch=url.parent) == read(save(content))
    assert len(s3.requests) <= 8
    with s3.failing(1, ("403",), when=lambda request: request.range and request.range[0] > 0):  # noqa: SIM117
        with pytest.raises(StoreError):
            for section in cut_file(url, ReadOptions(skip_bad=True)):
                assert not section.faults


def test_of_a_named_column_no_other_is_fetched_and_their_prose_is_estimated(s3):
    rows = 6000
    table = pa.table({"text": TEXTS[:1] * rows, "raw": [f"a b {RNG.randbytes(500).hex()}" for _ in range(rows)]})
    pq.write_table(table, packed := io.BytesIO(), row_group_size=500, compression="none")
    (section,) = cut_file(in_store(s3, packed.getvalue()), ReadOptions(text_field="text"))
    assert (len(section.texts), section.unread) == (rows, {"raw": rows * 1002})
    assert sum(request.range[1] - request.range[0] for request in s3.requests if request.range) < 0.8 * packed.tell()
