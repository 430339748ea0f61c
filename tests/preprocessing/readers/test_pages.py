"""WARC files, HTML files and JATS articles."""

import gzip
import random
import sys
import zlib
from collections import Counter

import brotli
import pytest
import zstandard

from bertforge.files.errors import ResumableError, UserError
from bertforge.preprocessing.corpus.counts import FileCounts
from bertforge.preprocessing.readers import jats
from bertforge.preprocessing.readers.documents import id_of, text_of, url_of
from bertforge.preprocessing.readers.formats import cut_file, parse_section
from bertforge.preprocessing.readers.sections import BROKEN_FILES, BROKEN_RECORDS, ReadOptions
from bertforge.preprocessing.readers.web import limits, pages, responses, warc
from support.corpora import prose, read
from support.crawls import HTML, record_id, response, warc_record, web_page, write_warc

TEXT = "The café opened in May & nobody came.\nIt closed again, and the owner moved to Nîmes."
PAGE = web_page(TEXT).encode()
GOOD = warc_record("response", response(PAGE, HTML))
FOREIGN = {
    "windows-1251": "Съешь же ещё этих мягких французских булок, да выпей чаю, пока он не остыл.",
    "shift_jis": "今日は天気が良いので、友達と一緒に公園へ散歩に行きました。とても楽しかったです。",
    "iso-2022-jp": "今日は天気が良いので、友達と一緒に公園へ散歩に行きました。とても楽しかったです。",
    "gb2312": "今天天气很好，我们一起去公园散步，然后在湖边的小饭馆吃了午饭。",
    "iso-8859-1": "Le garçon a mangé une crème brûlée à Nîmes, près de l'église.",
}


def chunked(body, size=700):
    parts = [body[at : at + size] for at in range(0, len(body), size)]
    return b"".join(b"%x;a=b\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])


def page_record(body, *headers, **status):
    return warc_record("response", response(body, *headers, **status))


@pytest.mark.parametrize("name", ["crawl.warc.gz", "crawl"])
def test_a_crawl_gives_its_pages_main_text_with_their_ids(name, tmp_path):
    rng = random.Random(0)
    texts = [f"{prose(rng)}\n{prose(rng)}" for _ in range(25)]
    path = write_warc(tmp_path / name, texts)
    for section_size in (None, 50_000):
        documents = read(path, section_size, dropped := Counter())
        assert list(map(text_of, documents)) == [text.replace("\n", "\n\n") for text in texts]
        assert list(map(id_of, documents)) == list(map(record_id, range(25)))
        assert url_of(documents[3]) == "https://site3.example/page/3"
        assert dropped == {responses.NOT_HTML: 1, responses.NOT_OK: 1}


SENT_AS = {
    "chunks": page_record(chunked(PAGE), HTML, "Transfer-Encoding: chunked"),
    "gzip in chunks": page_record(
        chunked(gzip.compress(PAGE)), HTML, "transfer-encoding:Chunked", "Content-Encoding: gzip"
    ),
    "deflate": page_record(zlib.compress(PAGE), HTML, "Content-Encoding: deflate"),
    "bare deflate": page_record(zlib.compress(PAGE)[2:-4], HTML, "Content-Encoding: deflate"),
    "brotli": page_record(brotli.compress(PAGE, quality=1), HTML, "Content-Encoding: br"),
    "zstd": page_record(zstandard.compress(PAGE), HTML, "Content-Encoding: zstd"),
    "decoded by the crawler": page_record(PAGE, HTML, "Transfer-Encoding: chunked", "Content-Encoding: gzip"),
    "a wrong length": page_record(PAGE, HTML, "Content-Length: 999999"),
    "no type": page_record(PAGE),
    "a wrong charset": page_record(PAGE, "Content-Type: text/html; charset=ISO-8859-1"),
    "wrongly called UTF-8": page_record(PAGE.decode().encode("cp1252"), HTML),
    "UTF-16": page_record(PAGE.decode().encode("utf-16"), HTML),
    "after 100 Continue": warc_record("response", response(response(PAGE, HTML), status="100 Continue")),
    "a resource": warc_record("resource", PAGE, 0, "Content-Type: text/html"),
}


@pytest.mark.parametrize("way", SENT_AS)
def test_a_page_is_the_same_however_it_was_sent(way, save):
    assert read(save(SENT_AS[way])) == [TEXT.split("\n")]


@pytest.mark.parametrize("charset", FOREIGN)
def test_a_charset_comes_from_the_server_or_the_page_or_the_bytes(charset, save):
    text = FOREIGN[charset]
    bare, declared = (web_page(text, head=head).encode(charset) for head in ("", f"<meta charset='{charset}'>"))
    records = (
        page_record(bare, f'Content-Type: text/html;charset="{charset}"') + page_record(declared) + page_record(bare)
    )
    assert read(save(records)) + read(save(declared)) + read(save(bare), encoding=charset) == [[text]] * 5


BOMB = b"<html>" + b" " * limits.LARGEST_PAGE
LEFT_OUT = [
    (responses.NOT_OK, lambda: page_record(PAGE, HTML, status="404 Not Found")),
    (responses.NOT_HTML, lambda: page_record(b"{}", "Content-Type: application/json")),
    (responses.NOT_HTML, lambda: page_record(b"%PDF-1.4 words", HTML)),
    (responses.NOT_HTML, lambda: warc_record("response", b"20240518\nexample. 300 IN A 192.0.2.1")),
    (responses.TRUNCATED, lambda: warc_record("response", response(PAGE, HTML), 0, "WARC-Truncated: length")),
    (responses.TRUNCATED, lambda: page_record(PAGE[:-999], HTML, f"Content-Length: {len(PAGE)}")),
    (responses.TRUNCATED, lambda: page_record(chunked(PAGE)[:-999], HTML, "Transfer-Encoding: chunked")),
    (responses.TRUNCATED, lambda: page_record(gzip.compress(PAGE)[:-99], HTML, "Content-Encoding: gzip")),
    (responses.UNDECODABLE, lambda: page_record(b"\x1f\x8b and no more of it", HTML, "Content-Encoding: gzip")),
    (warc.REVISITS, lambda: warc_record("revisit", response(b"", HTML))),
    (pages.NO_TEXT, lambda: page_record(web_page("").encode(), HTML)),
    (pages.NO_TEXT, lambda: page_record(b"", HTML)),
    (pages.NO_TEXT, lambda: page_record(b"<frameset><frame src=a></frameset>", HTML)),
    (pages.GARBLED, lambda: page_record(web_page("caf\ufffd " * 9).encode(), HTML)),
    (limits.TOO_LARGE, lambda: page_record(BOMB, HTML)),
    (limits.TOO_LARGE, lambda: page_record(gzip.compress(BOMB, 1), HTML, "Content-Encoding: gzip")),
    (limits.TOO_LARGE, lambda: page_record(brotli.compress(BOMB, quality=1), HTML, "Content-Encoding: br")),
    (limits.TOO_DEEP, lambda: page_record(b"<div>a" * 300, HTML)),
    (limits.TOO_DEEP, lambda: page_record(b"<div></x>" * 9000 + b"</div>" * 9000, HTML)),
    (limits.TOO_DEEP, lambda: page_record(b"".join(b"<p><b id=%d>a<!--</b>--></p>" % n for n in range(3000)), HTML)),
    (limits.TOO_MANY_TAGS, lambda: page_record(b"a<br>" * (limits.MOST_TAGS + 1), HTML)),
    (limits.TOO_MANY_TAGS, lambda: page_record(b"<p a='>' " + b"b " * 9000 + b">words", HTML)),
    (limits.TOO_MANY_TAGS, lambda: page_record(b"".join(b"<br name-%d>" % n for n in range(20_000)), HTML)),
    (limits.TOO_DEEP, lambda: page_record(b"<div>" * 200 + b"word " * 400_000, HTML)),
    (limits.TOO_MANY_TAGS, lambda: page_record(b"<select>" + b"<option>a" * 11_000, HTML)),
]


@pytest.mark.parametrize(("reason", "record"), LEFT_OUT, ids=[reason for reason, _ in LEFT_OUT])
def test_a_page_that_is_left_out_is_counted_by_its_reason(reason, record, save):
    assert read(save(GOOD + record() + GOOD), dropped=(dropped := Counter())) == [TEXT.split("\n")] * 2
    assert dropped == {reason: 1}


@pytest.mark.parametrize("depth", range(6))
def test_a_list_is_kept_unless_it_is_one_of_links(depth, save):
    menu = "<ul><li><a href=/>Home</a><li><a href=/a>About us</a></ul>"
    page = f"<html>{'<div>' * depth}{menu}<p>Before you leave the house, take:</p><ul><li>a warm coat<li>the keys</ul>"
    assert read(save(page)) == [["Before you leave the house, take:", "a warm coat", "the keys"]]


def test_tags_that_are_only_left_open_are_within_the_limits(save):
    rows = "<tr><td><font size=2><span>Some words in a cell" * 300
    script = "<script>if (a<b " + "x " * 9000 + ") {}</script>"
    (document,) = read(save(f"<html>{script}<svg>{'<g/>' * 6000}</svg><table>{rows}</table>{'<p>More words.' * 300}"))
    assert len(document) == 600


def test_a_damaged_crawl_is_named_and_keeps_what_came_before(save):
    packed = gzip.compress(GOOD) * 40
    for content, message, reason in (
        (GOOD * 2 + GOOD[:-99], "record 3: it is cut short", BROKEN_RECORDS),
        (GOOD + GOOD.replace(b"<main>", b"<main >   <!-- -->") + GOOD, "record 2: it does not end", BROKEN_RECORDS),
        (packed[:-99], "damaged or cut short", BROKEN_FILES),
    ):
        with pytest.raises(UserError, match=f"^{save(content)}.*{message}"):
            read(save(content))
        assert len(read(save(content), dropped=(dropped := Counter()), skip_bad=True)) in (2, *range(35, 40))
        assert dropped == {reason: 1}


def test_mangled_crawls_give_documents_or_a_users_error(save):
    rng, whole = random.Random(1), b"".join(SENT_AS[way] for way in ("gzip in chunks", "brotli", "zstd"))
    for _ in range(100):
        content = bytearray(whole)
        for at in [rng.randrange(400), *rng.sample(range(len(content)), 2)]:
            content[at] = rng.randrange(256)
        documents = read(save(bytes(content)), dropped=(dropped := Counter()), format="warc", skip_bad=True)
        assert documents or dropped


def test_a_wet_file_and_a_crawl_are_not_taken_for_each_other(save):
    with pytest.raises(UserError, match="Set format=warc"):
        read(save(GOOD), format="wet")
    with pytest.raises(UserError, match="no WARC file"):
        read(save(PAGE), format="warc")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
def test_an_html_file_is_a_page(encoding, save):
    page = web_page(TEXT, head='<meta charset="utf-8"><link rel="canonical" href="https://site.example/a">')
    (document,) = read(save(gzip.compress(page.replace("\n", "\r\n").encode(encoding)), "a"))
    assert (document, id_of(document), url_of(document)) == (TEXT.split("\n"), "a", "https://site.example/a")


def test_an_html_file_over_a_limit_is_bad_input_and_what_lies_beside_pages_is_counted(save):
    with pytest.raises(UserError, match=r"a\.html: pages that are nested too deeply are not read"):
        read(save("<div>a" * 300, "a.html"))
    assert not read(save("p { margin: 0 }", "a.css"), dropped=(dropped := Counter()), format="html")
    assert dropped == {"files that are not HTML": 1}
    assert read(save(PAGE, "a.txt"), format="html") == [TEXT.split("\n")]


def test_the_share_that_is_kept_is_of_the_text_that_a_page_shows(save):
    path = save(f"<html><script>{'x' * 999}</script><nav>{'menu ' * 10}</nav><p>{'words ' * 12}")
    (section,) = cut_file(path, ReadOptions())
    counts = FileCounts.of(section, parse_section(section, ReadOptions()), 0)
    assert (counts.share, counts.unread) == (0.6, {pages.BOILERPLATE: 40})


@pytest.mark.parametrize("content", [GOOD, PAGE], ids=["warc", "html"])
def test_without_the_extra_the_install_command_is_given_and_not_skipped(content, save, monkeypatch):
    monkeypatch.setitem(sys.modules, "resiliparse", None)
    with pytest.raises(ResumableError, match=r"pip install 'bertforge\[web\]'"):
        read(save(content), skip_bad=True)


DOCTYPE = '<?xml version="1.0"?>\n<!DOCTYPE article PUBLIC "-//NLM//DTD JATS//EN" "JATS-archivearticle1.dtd">\n'
ARTICLE = """<article article-type="research-article"><?properties open_access?><front><journal-meta><journal-title>A
Journal</journal-title></journal-meta><article-meta><article-id pub-id-type="pmc">123</article-id><title-group>
<article-title>Tides in <italic>Nîmes</italic></article-title></title-group><aff>A University</aff>
<abstract><sec><title>Background</title><p>We gave &alpha;-toxin &amp; &bgr;-toxin.</p></sec></abstract></article-meta>
</front><body><sec><title>Methods</title><p>It is known [<xref ref-type="bibr">1</xref>,<xref ref-type="bibr">2</xref>]
that CO<sub>2</sub> rises<sup><xref ref-type="bibr">3</xref></sup>, as <xref ref-type="bibr">Lee (2001)</xref> found in
10<sup>5</sup> cells (<xref ref-type="fig">Fig. 1</xref>).<fig><caption><p>A caption.</p></caption></fig></p>
<p>Take <inline-formula><alternatives><tex-math>\\documentclass{x}</tex-math><mml:math><mml:mi>k</mml:mi></mml:math>
</alternatives></inline-formula> of them:<disp-formula>E=1</disp-formula><list><list-item><label>a</label><p>One
item.</p></list-item></list></p><table-wrap><table><tr><td>A cell</td></tr></table></table-wrap></sec></body>
<back><ref-list><ref>A reference</ref></ref-list></back><sub-article><body><p>A review.</p></body></sub-article>
</article>
"""
PARAGRAPHS = [
    "Tides in Nîmes",
    "We gave α-toxin & β-toxin.",
    "It is known that CO2 rises, as Lee (2001) found in 10^5 cells (Fig. 1).",
    "Take k of them:",
    "One item.",
]


def test_a_jats_article_gives_its_title_abstract_and_paragraphs(save):
    (document,) = read(save(DOCTYPE + ARTICLE))
    assert document == PARAGRAPHS
    assert (id_of(document), url_of(document)) == ("PMC123", "https://pmc.ncbi.nlm.nih.gov/articles/PMC123/")
    declared = '<?xml version="1.0" encoding="ISO-8859-2"?>' + ARTICLE.replace("Nîmes", "Győr")
    assert read(save(declared.encode("iso-8859-2")))[0][0] == "Tides in Győr"


def test_a_set_of_articles_is_cut_between_them(save):
    bare = ARTICLE.partition("<abstract>")[0] + "</article-meta></front></article>"
    whole = f"<pmc-articleset>{ARTICLE * 3}{bare}</pmc-articleset>"
    assert read(save(whole), 100, dropped := Counter()) == [PARAGRAPHS] * 3
    assert dropped == {jats.NO_TEXT: 1}
    for content, message in (
        (whole[:-17], "ends before </pmc-articleset>"),
        (whole[:2000], "line 13: this article is not well-formed"),
        (ARTICLE.replace("<p>Take", "<p>" + "<bold>" * 200 + "</bold>" * 200), "nested over 100 deep"),
    ):
        with pytest.raises(UserError, match=message):
            read(save(content))


def test_an_articles_own_entities_are_never_expanded(save):
    secret = save("a secret", "secret").as_uri()
    doctype = f'<!DOCTYPE article [<!ENTITY a "aaa"><!ENTITY b "&a;&a;"><!ENTITY c SYSTEM "{secret}">]>'
    assert read(save(doctype + ARTICLE.replace("Take", "&b;Take&c;")), dropped=(dropped := Counter())) == [PARAGRAPHS]
    assert dropped == {jats.UNKNOWN_ENTITIES: 2}
