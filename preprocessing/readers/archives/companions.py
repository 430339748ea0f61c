"""The files beside a corpus that are no part of it, by their names. The rules hold for folders and archives alike."""

import re
from collections import Counter
from collections.abc import Sequence

_PACKED = r"(\.(gz|bz2|xz|zst))?"
NOTE = re.compile(
    r"(?i)((readme|licen[cs]e|copying|notice|citation|changelog)([._-][a-z]{2})?(\.(md|txt|rst|html|cff))?"
    rf"|sources\.md|index\.(txt|html?|json)|manifest\.json){_PACKED}"
)
BOOKKEEPING = re.compile(
    rf"""(?ix)
    ( .*(md5|sha\d*|check)sums?(\.\w+)? | .*\.(md5|sha\d*|crc|sig|asc|idx|index|cdxj?|paths|torrent|lock)
    | (.*[._-])?multistream-index\d*\.txt(-p\d+p\d+)? | .*-rss\.xml
    | (dataset_infos?|dataset_dict|state|dumpstatus)\.json | _success | _(common_)?metadata | thumbs\.db | desktop\.ini
    ){_PACKED}"""
)
NOT_TEXT = re.compile(
    r"(?i)\.(png|jpe?g|gif|tiff?|bmp|ico|webp|svg|eps|ps|pdf|docx?|xlsx?|pptx?|od[tsp]|epub|mp[34g]|mov|avi|wmv|wav"
    r"|ogg|webm|woff2?|ttf|otf|eot)$"
)
STYLE_OR_SCRIPT = re.compile(r"(?i)\.(css|m?js)(\.map|\.download)?$")
# By format: what else lies beside its files. Pages have all kinds of names, so it is these that are listed.
_BESIDE = {
    "html": re.compile(rf"(?i)\.(css|m?js|map|json|xml|txt|md|rst|py|inv|csv|download){_PACKED}$"),
    "jats": re.compile(rf"(?i)\.(txt|csv|tsv|html?|rtf|md|json|r|py|fasta|fa){_PACKED}$"),
}
_MOST_NOTES = 3  # with one name


def why_not_of_format(name: str, format: str) -> str | None:
    """Whether its name rules a file out, when the user has asked for pages or for articles."""
    is_other = format in _BESIDE and (_BESIDE[format].search(name) or NOT_TEXT.search(name))
    return f"files that are not {format.upper()}" if is_other else None


def are_companions(notes: Sequence[str], files: int) -> list[bool]:
    """Many files called notice or index, or mostly READMEs, are the corpus itself. `files` is how many there are."""
    kinds = [re.split(r"[._-]", name.lower())[0] for name in notes]
    counts = Counter(kinds)
    most = dict.fromkeys(("readme", "license", "licence"), max(files // 2, _MOST_NOTES))  # one in each data set
    return [counts[kind] <= most.get(kind, _MOST_NOTES) for kind in kinds]
