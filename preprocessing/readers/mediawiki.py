"""MediaWiki XML dumps: the latest revision of each article, without redirects or other namespaces.

Each page is parsed as a document of its own. It then has no DTD, so no entity can expand.
"""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote
from xml.etree import ElementTree

from bertforge.files.errors import UserError
from bertforge.files.text import TextFile
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import SAMPLE_CHARACTERS, Layout, ReadOptions, Section, cut_text

ROOT = re.compile(r"<(\w+:)?mediawiki[\s>]")
_NAMESPACE = re.compile(r"""<(?:\w+:)?namespace\s[^>]*?key=["'](-?\d+)["'][^>/]*>([^<]+)<""")
_BASE = re.compile(r"<(?:\w+:)?base>(https?://[^<]*?/wiki/)")
_UNSHOWN_KEYS = ("-2", "6", "14")  # media, files and categories: a link to one is not part of the sentence


@dataclass(frozen=True)
class _Site:
    prefix: str  # of the XML tags
    namespaces: dict[str, str]  # lower-case names by key
    articles: str  # what stands before a title in its URL, if known


def cut(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    sample = file.start[:SAMPLE_CHARACTERS]
    if not (root := ROOT.search(sample)):
        raise UserError(f"{file.path}: this is no MediaWiki dump. Leave format out, or name another.")
    if (at := sample.find("<!ENTITY", 0, root.start())) >= 0:
        raise file.error(sample.count("\n", 0, at) + 1, "XML entities are not expanded. Use the dump as published.")
    namespaces = {key: html.unescape(name).strip().lower() for key, name in _NAMESPACE.findall(sample)}
    site = _Site(root[1] or "", namespaces, base[1] if (base := _BASE.search(sample)) else "")
    # The cut comes before a page, so that the dump's closing tag lies in the last section.
    return cut_text(
        file, Layout(str(file.path), "mediawiki", file.encoding, details=site), rf"(?=<{site.prefix}page[\s>])"
    )


def _why_dropped(page: ElementTree.Element, text: str, site: _Site) -> str | None:
    prefix, colon, _ = page.findtext("title", "").partition(":")
    by_title = "other" if colon and prefix.strip().lower() in site.namespaces.values() else "0"
    if page.findtext("ns", by_title).strip() != "0" or page.findtext("revision/model", "wikitext") != "wikitext":
        return "pages that are not articles"
    if page.find("redirect") is not None or re.match(r"\s*#\w+:?\s*\[\[[^\]]*\]\]", text):
        return "redirects"
    return None


def parse(section: Section) -> Iterator[Document]:
    from bertforge.preprocessing.readers import wiki_markup

    site, offset = section.layout.details, 0
    unshown = [site.namespaces[key] for key in _UNSHOWN_KEYS if key in site.namespaces]
    for index, part in enumerate(re.split(rf"(?=<{site.prefix}page[\s>])", section.text)):
        start, offset = offset, offset + len(part)
        if not index:
            continue  # the header, or nothing
        source = part[: closing.end()] if (closing := re.search(rf"</{site.prefix}page\s*>", part)) else part
        try:
            page = ElementTree.fromstring(re.sub(rf"(</?){site.prefix}", r"\1", source) if site.prefix else source)
            text = "".join(element.text or "" for element in page.findall("revision/text")[-1:])
            title = page.findtext("title", "").strip()
            url = site.articles and title and site.articles + quote(title.replace(" ", "_"), safe="/:(),!*;@$")
            id = title or f"{section.id_at(section.first_line)}, page {index}"
            if reason := _why_dropped(page, text, site):
                section.leave_out(reason, id, url)
            else:
                yield from cut_documents(list(wiki_markup.paragraphs(text, unshown)), id=id, url=url)
        except ElementTree.ParseError as error:
            cause = f"this page is not well-formed XML ({str(error).partition(':')[0]})"
            section.fault_at(start, f"{cause}, or is cut short. Download the dump again.")
        except (RecursionError, wiki_markup.mwparserfromhell.parser.ParserError):
            section.fault_at(start, "this page's markup cannot be parsed. Remove the page.")
    if section.is_last and not section.faults and f"</{site.prefix}mediawiki" not in section.text[-1000:]:
        section.fault_at(len(section.text), "the dump ends before </mediawiki>, so it is cut short. Download it again.")
