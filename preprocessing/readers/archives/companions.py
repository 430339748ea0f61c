"""The files that lie beside pages and articles, or in an archive of texts, and are known by their names to be none."""

import re

from bertforge.files.finding import PACKED

NOT_TEXT = re.compile(
    r"(?i)\.(png|jpe?g|gif|tiff?|bmp|ico|webp|svg|eps|ps|pdf|docx?|xlsx?|pptx?|od[tsp]|epub|mp[34g]|mov|avi|wmv|wav"
    r"|ogg|webm|woff2?|ttf|otf|eot)$"
)
STYLE_OR_SCRIPT = re.compile(r"(?i)\.(css|m?js)(\.map|\.download)?$")
# By format: what else lies beside its files. Pages have all kinds of names, so it is these that are listed.
_BESIDE = {
    "html": re.compile(rf"(?i)\.(css|m?js|map|json|xml|txt|md|rst|py|inv|csv|download){PACKED}$"),
    "jats": re.compile(rf"(?i)\.(txt|csv|tsv|html?|rtf|md|json|r|py|fasta|fa){PACKED}$"),
}


def why_not_of_format(name: str, format: str) -> str | None:
    """Whether its name rules a file out, when the user has asked for pages or for articles."""
    is_other = format in _BESIDE and (_BESIDE[format].search(name) or NOT_TEXT.search(name))
    return f"files that are not {format.upper()}" if is_other else None
