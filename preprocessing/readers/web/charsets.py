"""A page's bytes as text. What servers and pages declare is often wrong, so the bytes must bear it out."""

import codecs
import re

_MARKS = {"utf-8-sig": (codecs.BOM_UTF8,), "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)} | {
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
}
_DECLARED = re.compile(rb"""(?i)<(?:meta\s[^<>]{0,200}?charset|\?xml\s[^<>]{0,40}?encoding)\s*=[\s"']*([\w:-]+)""")
_SEARCHED = 1 << 14  # bytes
# Browsers read these as their supersets, and so pages are written in those.
_SUPERSETS = {"gbk": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949", "big5": "big5hkscs", "iso8859-11": "cp874"}
_OTHER_LATIN = re.compile(r"cp125[0478]|iso8859-(2|3|4|1[03-6])|mac.roman")
_ENOUGH_ACCENTS = 20  # to tell those from the far more common Western one
_ASCII = bytes(range(128))


def codec_of(label: str) -> str | None:
    """Of a charset's name on the web."""
    from resiliparse.parse.encoding import map_encoding_to_html5

    name = map_encoding_to_html5(label, fallback_utf8=False) if label else None
    return name and _SUPERSETS.get(name, name)


def _fitting(content: bytes, codec: str) -> str | None:
    """The text, unless more than a few stray bytes are not of this encoding."""
    text = content.decode(codec, "replace")
    strays = text.count("\ufffd")
    return text if not strays or strays < len(content.translate(None, _ASCII)) / 20 else None


def decode(content: bytes, codec: str | None) -> str:
    """`codec` is what the server or the user says. A byte-order mark comes before that, and the page's word after."""
    from resiliparse.parse.encoding import detect_encoding

    if marked := next((name for name, marks in _MARKS.items() if content.startswith(marks)), None):
        return content.decode(marked, "replace")
    own = codec_of(found[1].decode()) if (found := _DECLARED.search(content, 0, _SEARCHED)) else None
    # Text in another encoding is hardly ever valid UTF-8, but for ISO-2022 with its escapes, and UTF-16 with its zeros.
    is_wide = b"\0" in content[:100]
    first = [] if is_wide or b"\x1b$" in content else ["utf-8"]
    for name in dict.fromkeys([*first, codec, own]):
        if name and (is_wide or not name.startswith(("utf-16", "utf-32"))) and (text := _fitting(content, name)):
            return text
    telling = b" ".join(re.findall(rb"(?<![^<>])[^<>\x80-\xff]*+[\x80-\xff][^<>]*+", content))
    guess = codec_of(detect_encoding(telling or content) or "") or "cp1252"
    is_unclear = _OTHER_LATIN.fullmatch(guess) and len(telling.translate(None, _ASCII)) < _ENOUGH_ACCENTS
    return content.decode("cp1252" if is_unclear else guess, "replace")
