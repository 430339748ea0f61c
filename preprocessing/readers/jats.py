"""JATS XML, as PubMed Central ships it: an article's title, abstract and the paragraphs of its body.

Each article is parsed as a document of its own. It then has no DTD, so nothing is fetched and no entity can expand.
"""

import html.entities
import re
from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from bertforge.files.errors import UserError
from bertforge.files.tables.records import visible_length
from bertforge.files.text import TextFile, check_encoding
from bertforge.preprocessing.readers.documents import Document, cut_documents
from bertforge.preprocessing.readers.sections import SAMPLE_CHARACTERS, Layout, ReadOptions, Section, cut_text

UNREAD, NO_TEXT, UNKNOWN_ENTITIES = "references, tables and figures", "articles with no text", "unknown XML entities"
DEEPEST = 100
_ROOT = re.compile(
    r"(?s)(?:\s|<!--.*?(?:-->|\Z)|<[?!][^<>]*+>?|\]\s*>|%[\w.-]+;)*+<(article|pmc-articleset|OAI-PMH)[\s>]"
)
_BOUNDARY = r"(?=<article[\s>])"
_DECLARED = re.compile(r"""<\?xml[^>]*encoding=["']([\w-]+)""")
_ENTITY = re.compile(r"&(?!(?:amp|lt|gt|quot|apos);)([A-Za-z][\w.-]{0,40};)")
_ISO_GREEK = "a b g d e z ee th i k l m n x o p r sf s t u ph kh ps oh"  # the DTD has these names beside HTML's
_CHARACTERS = html.entities.html5 | {
    f"{spelling}gr;": letter
    for at, name in enumerate(_ISO_GREEK.split())
    for spelling, letter in ((name, chr(0x3B1 + at)), (name.upper(), chr(0x3B1 + at).upper()))
    for spelling in (spelling, name.capitalize())[: 1 + letter.isupper()]
}
_LEFT_OUT = frozenset(
    """ack alt-text annotation annotation-xml array attrib chem-struct-wrap code disp-formula disp-formula-group
    element-citation fig fig-group fn fn-group glossary graphic inline-graphic kwd-group label media mixed-citation
    object-id permissions preformat ref-list sec-meta supplementary-material table table-wrap table-wrap-group tex-math
    title caption""".split()  # noqa: SIM905
)
_BLOCKS = frozenset(
    ("p", "sec", "list", "list-item", "def-item", "disp-quote", "boxed-text", "statement", "verse-line")
)
_OTHER_ABSTRACTS = ("graphical", "teaser", "toc", "precis", "short")  # a line or two that repeat the abstract
_CITED, _BREAK = "\0", "\1"  # XML cannot hold them
_NUMBERED = re.compile(r"[\W\d]*")
_RUN = r"\0(?:[ ,;‒–—−-]*+\0)*+"
_CITATIONS = re.compile(rf" ?(?:\[ ?{_RUN} ?\]|\( ?{_RUN} ?\)|{_RUN})")


def is_jats(sample: str) -> bool:
    root = _ROOT.match(sample) if sample.startswith("<") else None
    return bool(root and (root[1] == "pmc-articleset" or re.search(r"<front[\s/>]", sample)))


def cut(file: TextFile, options: ReadOptions) -> Iterator[Section]:
    if not is_jats(file.start[:SAMPLE_CHARACTERS].lstrip()):
        raise UserError(f"{file.path}: this is no JATS article. Leave format out, or leave the file out.")
    declared = _DECLARED.match(file.start) if options.encoding == "auto" and file.encoding == "cp1252" else None
    if declared and not declared[1].lower().startswith(("utf", "iso-8859-1", "us-")):
        file = TextFile(file.path, check_encoding(declared[1]))
    root = _ROOT.match(file.start[:SAMPLE_CHARACTERS].lstrip())
    return cut_text(file, Layout(str(file.path), "jats", file.encoding, details=root and root[1]), _BOUNDARY)


def _character(section: Section, entity: re.Match[str]) -> str:
    section.dropped[UNKNOWN_ENTITIES] += entity[1] not in _CHARACTERS
    return "".join(f"&#{ord(character)};" for character in _CHARACTERS.get(entity[1], ""))


def _tree(source: str) -> Element:
    """Without namespaces, as their prefixes may be declared outside the article, or by its DTD."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    parser.Parse(source, True)
    return builder.close()


def _is_mark(xref: Element) -> bool:
    """A footnote's, or a citation's number. Names and years are part of their sentence."""
    text, kind = "".join(xref.itertext()), xref.get("ref-type")
    return kind == "fn" or (kind == "bibr" and bool(_NUMBERED.fullmatch(text)) and not re.search(r"\d{4}", text))


def _add_text(element: Element, parts: list[str], depth: int = 0) -> None:
    if depth > DEEPEST:
        raise RecursionError
    parts.append(element.text or "")
    for child in element:
        name = child.tag.rpartition(":")[2]
        if name == "xref" and _is_mark(child):
            parts.append(_CITED)
        elif name in _LEFT_OUT or name == "break":
            parts.append("" if name in ("tex-math", "inline-graphic", "fn") else " ")
        else:
            is_power = name == "sup" and parts[-1][-1:].isdigit() and re.match(r"[-−–+]?\d", child.text or "")
            parts.append(_BREAK if name in _BLOCKS else "^" if is_power else "")  # or 10⁵ would read 105
            _add_text(child, parts, depth + 1)
            parts.append(_BREAK if name in _BLOCKS else "")
        parts.append(child.tail or "")


def _paragraphs(elements: list[Element]) -> list[str]:
    parts: list[str] = []
    for element in elements:
        _add_text(element, parts)
        parts.append(_BREAK)
    texts = (" ".join(text.split()) for text in "".join(parts).split(_BREAK))
    cleaned = (_CITATIONS.sub("", text).strip() if _CITED in text else text for text in texts)
    return [text for text in cleaned if text]


def _name(article: Element) -> tuple[str, str]:
    """(id, URL)"""
    ids = {one.get("pub-id-type"): (one.text or "").strip() for one in article.iterfind("front/*/article-id")}
    if number := (ids.get("pmcid") or ids.get("pmc") or "").removeprefix("PMC"):
        return f"PMC{number}", f"https://pmc.ncbi.nlm.nih.gov/articles/PMC{number}/"
    return (doi, f"https://doi.org/{doi}") if (doi := ids.get("doi")) else ("", "")


def _read_article(section: Section, source: str, place: str) -> Iterator[Document]:
    article = _tree(_ENTITY.sub(partial(_character, section), source))
    abstracts = article.findall("front/article-meta/abstract")
    abstracts = [one for one in abstracts if one.get("abstract-type") not in _OTHER_ABSTRACTS] or abstracts
    title = _paragraphs(article.findall("front/article-meta/title-group/article-title"))
    paragraphs = _paragraphs([*abstracts, *article.findall("body")])
    section.texts.append(text := "\n".join([*title, *paragraphs] if paragraphs else []))
    section.unread[UNREAD] += max(visible_length("".join(article.itertext())) - visible_length(text), 0)
    id, url = _name(article)
    if paragraphs:
        yield from cut_documents([*title, *paragraphs], id=id or place, url=url)
    else:
        section.leave_out(NO_TEXT, id or place, url)


def parse(section: Section) -> Iterator[Document]:
    offset, root = 0, section.layout.details
    for index, part in enumerate(re.split(_BOUNDARY, section.text)):
        start, offset = offset, offset + len(part)
        if not index:
            continue  # the header, or nothing
        source = part[: closing.end()] if (closing := re.search(r"</article\s*>", part)) else part
        place = section.id_at(section.first_line) + (f", article {index}" if index > 1 else "")
        try:
            yield from _read_article(section, source, place)
        except expat.ExpatError as error:
            cause = f"this article is not well-formed XML ({str(error).partition(':')[0]})"
            section.fault_at(start, f"{cause}, or is cut short. Download it again.")
        except RecursionError:
            section.fault_at(start, f"this article is nested over {DEEPEST} deep. Remove it.")
    if section.is_last and not section.faults and f"</{root}" not in section.text:
        section.fault_at(len(section.text), f"the file ends before </{root}>, so it is cut short. Download it again.")
    section.text = ""  # the report counts the articles' text, and not their markup
