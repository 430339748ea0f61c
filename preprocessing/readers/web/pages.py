"""The main text of a web page, without its menus and other boilerplate; and HTML files, each of which is a page."""

import importlib.util
import re
from collections.abc import Iterator
from typing import Any

from bertforge.files.archives import OpenFile, Unpacked
from bertforge.files.errors import ResumableError, UserError
from bertforge.files.tables.records import visible_length
from bertforge.files.text import TextFile
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import Layout, Packed, ReadOptions, Section
from bertforge.preprocessing.readers.web import charsets, limits
from bertforge.preprocessing.readers.web.limits import LeftOutError

SUFFIXES = {".html", ".htm", ".xhtml", ".shtml"}
OPENING = re.compile(r"(?is)(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*+<(!doctype\s+html|html[\s>])")
BOILERPLATE = "menus and other boilerplate"
NO_TEXT, GARBLED = "pages with no main text", "pages in an unknown encoding"
_MOST_UNDECODED = 0.01
_TOP_LEVELS = 3


def require_library(path: object) -> None:
    if not importlib.util.find_spec("resiliparse"):
        raise ResumableError(
            f"{path}: reading web pages needs resiliparse, which is not installed. Run: pip install 'bertforge[web]'"
        )


def _lists_near(parent: Any, levels: int) -> Iterator[Any]:
    """Going through a selector's results would take quadratic time."""
    child = parent.first_element_child
    while child is not None:
        if child.tag == "ul":
            yield child
        elif levels > 1:
            yield from _lists_near(child, levels - 1)
        child = child.next_element


def _keep_lists(tree: Any) -> None:
    """The library takes any list near the top of the tree for a menu. Lower down, it goes by the list's links."""
    for element in list(_lists_near(tree.body, _TOP_LEVELS)):
        for _ in range(_TOP_LEVELS):
            wrapper = tree.create_element("div")
            element.parent.replace_child(wrapper, element)
            wrapper.append_child(element)


def page_text(section: Section, content: bytes, codec: str | None) -> tuple[str, str]:
    """(its main text, the URL that it gives itself). What else it shows is counted into the section."""
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.html import HTMLTree

    html = charsets.decode(content, codec)
    hides_tags = content.isascii() or b"\0" in content[:100]  # as ISO-2022 and UTF-16 do
    unclosed = limits.check_tags(html.encode() if hides_tags else content)
    tree = HTMLTree.parse(html)
    if tree.body is None or tree.document is None:  # frames
        raise LeftOutError(NO_TEXT)
    shown = extract_plain_text(tree, preserve_formatting=False, alt_texts=False)
    limits.check_depth(tree, unclosed, len(shown))
    _keep_lists(tree)
    text = extract_plain_text(tree, main_content=True, list_bullets=False, alt_texts=False, comments=False)
    if text.count("\ufffd") > _MOST_UNDECODED * len(text):
        raise LeftOutError(GARBLED)
    link = tree.head and tree.head.query_selector("link[rel=canonical]")
    url = (link and link.getattr("href")) or ""

    section.unread[BOILERPLATE] += max(visible_length(shown) - visible_length(text), 0)
    if not text.strip():
        raise LeftOutError(NO_TEXT)
    section.texts.append(text)
    return text, url if url.startswith(("http://", "https://")) else ""


def cut(file: OpenFile, options: ReadOptions) -> Iterator[Section]:
    require_library(file)
    codec = options.encoding if options.encoding != "auto" else ""
    with Unpacked(file) as unpacked:
        content = bytearray()
        while len(content) <= limits.LARGEST_PAGE and (block := unpacked.read(1 << 16)):
            content += block
        position = unpacked.position
    if not codec and (b"\0" in content[:4000] or content.startswith(b"%PDF-")):
        codec = TextFile(file).encoding  # UTF-16, unless this refuses it as binary
    page = Packed(str(file).rpartition("/")[2], bytes(content), note=codec)
    yield Section(Layout(str(file), "html"), packed=[page], position=position)


def parse(section: Section) -> Iterator[Document]:
    """A file that is over a limit is bad input. In a crawl, where some always are, it is only counted."""
    (page,) = section.packed
    id = section.member or page.name
    try:
        if len(page.content) > limits.LARGEST_PAGE:
            raise LeftOutError(limits.TOO_LARGE)
        text, url = page_text(section, page.content, page.note)
    except LeftOutError as error:
        if (reason := str(error)) == NO_TEXT:
            section.leave_out(reason, id)
        else:
            remedy = "Set encoding=..." if reason == GARBLED else "Split it, or extract its text first."
            section.fault(UserError(f"{section.layout.path}: {reason} are not read. {remedy}"), reason, id)
    else:
        yield from cut_documents(text.splitlines(), id=id, url=url)
