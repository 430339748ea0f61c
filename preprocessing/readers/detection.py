"""Telling a file's format from its content, and from its name where the content leaves it open."""

import re

from bertforge.files.errors import UserError
from bertforge.files.tables import delimited
from bertforge.files.tables.formats import is_named_as_table
from bertforge.files.tables.json_records import detect_json
from bertforge.files.tables.records import TEXT_NAMES, find_name
from bertforge.files.text import TextFile
from bertforge.preprocessing.readers import jats, mediawiki, plain_text, wikiextractor, wikitext
from bertforge.preprocessing.readers.sections import SAMPLE_CHARACTERS, ReadOptions
from bertforge.preprocessing.readers.web import pages, records

TAG = re.compile(r"</[a-zA-Z][\w:-]*>|<[a-zA-Z][\w:-]*(\s+[\w:-]+=[^<>]*|\s*/)>|(?i:<(p|br|li|hr)>)")


def _is_table(file: TextFile, sample: str, options: ReadOptions) -> bool:
    """For a file whose name does not say so. Prose has commas too, so a header must name the text, or tabs be even."""
    wanted = (*TEXT_NAMES, *options.table.names)
    first_cells = re.findall(r"""(?m)(?:^|(?<=[,;|\t])) *"?([^,;|\t\n"]{1,60}?)"? *(?=$|[,;|\t])""", sample[:500])
    is_named = any(find_name(first_cells, name) for name in wanted)
    if not (is_named or re.search(r"\t(?<=\S\t)\t*\S", sample[:2000])) or re.search(r"(?m)^\|? ?:?-{3,}:? ?\|", sample):
        return False  # the last is a table in Markdown, which is part of a text
    if options.separator != "auto":
        return True
    dialect = delimited.sniff(file, options.table)
    if len(dialect.names) < 2 or dialect.regularity < 0.7:
        return False
    return any(find_name(dialect.names, name) for name in wanted) or (
        dialect.separator == "\t" and dialect.regularity > 0.98
    )


def _markup(file: TextFile, sample: str) -> str | None:
    """The name of the file's markup. A text with a few tags in it, as Markdown may have, has none."""
    if sample.startswith("{\\rtf"):
        return "RTF"
    tagged = sum(len(line) for line in sample.split("\n") if "<" in line and TAG.search(line))
    is_named = bool({".xml", ".nxml"} & {suffix.lower() for suffix in file.path.suffixes})
    is_declared = re.match(r"(?is)(<!--.*?-->\s*)?(<\?xml|<!doctype|<html)", sample)
    is_enclosed = sample.startswith("<") and (tagged > len(sample) / 2 or len(TAG.findall(sample)) > len(sample) / 500)
    return "XML or HTML" if is_declared or (tagged and is_named) or (tagged and is_enclosed) else None


def detect_format(file: TextFile, options: ReadOptions) -> str:
    sample = file.start[:SAMPLE_CHARACTERS].lstrip()
    if sample.startswith("<") and mediawiki.ROOT.search(sample):
        return "mediawiki"
    if re.match(records.OPENING, sample):
        return "wet"
    if jats.is_jats(sample):
        return "jats"
    # Look past the first line, so that a broken or foreign one gets an error and not a change of format.
    if any(wikiextractor.OPENING.match(line.lstrip()) for line in sample.split("\n", 5)[:5]):
        return "wikiextractor"
    if name := detect_json(file) or ("csv" if is_named_as_table(file.path) else None):
        return name
    is_named_as_page = not pages.SUFFIXES.isdisjoint(map(str.lower, file.path.suffixes))
    if pages.OPENING.match(sample) or (is_named_as_page and re.search(r"<[a-zA-Z][^<>]*>", sample)):
        return "html"
    if markup := _markup(file, sample):
        raise UserError(
            f"{file.path}: this is {markup}, whose markup would be trained on. Extract its text first, or set "
            "format=html if it is a web page, or format=book to read it as it is."
        )
    if _is_table(file, sample, options):
        return "csv"
    return "wikitext" if wikitext.is_wikitext(sample) else plain_text.detect_layout(sample)
