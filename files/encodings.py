"""Telling a file's encoding from its bytes. Where they leave it open, the user is asked rather than guessed for."""

import codecs
import io
import re
from collections.abc import Iterable
from pathlib import Path

from bertforge.files.errors import UserError

_SAMPLE_BYTES = 1 << 18
_MOST_BYTES_SEARCHED = 1 << 26
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_PUNCTUATION = "‘’“”„–—…«»°·£€§©®½¼¾×±´\xa0"
_ALPHABETS = ("àâæçéèêëîïôœùûü", "äöüßé", "áéíóúñü¿¡ºª", "áâãàçéêíóôõúºª", "àèéìòù", "åäöæøé")
_LOANWORD_LETTERS = "".join(_ALPHABETS) + "ÉÀÄÖÜÆ"


def _share(characters: str, allowed: Iterable[str]) -> float:
    return sum(map(characters.count, set(allowed))) / len(characters)


def _is_western(sample: bytes) -> bool:
    """Whether the bytes read as a Western European language in Windows-1252, which includes Latin-1."""
    text = sample.decode("cp1252", errors="replace")
    special = re.sub(r"[\x00-\x7f]+", "", text)
    if len(special) > 0.2 * len(text):
        return False
    if len(special) < 0.005 * len(text):
        return _share(special, _LOANWORD_LETTERS + _PUNCTUATION) >= 0.8
    return any(_share(special, letters + letters.upper() + _PUNCTUATION) >= 0.95 for letters in _ALPHABETS)


def detect_encoding(stream: io.BufferedIOBase, path: Path) -> str:
    sample = stream.read(_SAMPLE_BYTES)
    for mark, encoding in _MARKS.items():
        if sample.startswith(mark):
            return encoding
    even_zeros, odd_zeros = sample[0::2].count(0), sample[1::2].count(0)
    if max(even_zeros, odd_zeros) > max(len(sample) / 4, 20 * min(even_zeros, odd_zeros)):
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    if sample.startswith((b"PK\x03\x04", b"7z\xbc\xaf")) or sample[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(f"{path}: this is a zip, 7z or tar archive, or an Office file. Unpack it, or save it as CSV.")
    if sample.startswith(b"%PDF-") or len(re.findall(rb"[\x00-\x08\x0e-\x19]", sample)) > 0.01 * len(sample):
        raise UserError(f"{path}: this is a binary file, not text. Leave it out of input, or convert it to JSON lines.")
    declared = re.match(rb"""<\?xml[^>]*encoding=["']([\w-]+)""", sample)

    for _ in range(_MOST_BYTES_SEARCHED // _SAMPLE_BYTES):
        if not sample or not sample.isascii():
            break
        sample = stream.read(_SAMPLE_BYTES)
    sample += stream.read(_SAMPLE_BYTES)
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)
    broken = text.count("\ufffd") - sample.count("\ufffd".encode())
    sound = len(text) - len(text.encode("ascii", errors="ignore")) - broken
    if broken <= sound:
        return "utf-8"  # if it is damaged, the reader names the line
    # An editor that saves as UTF-8 leaves the declaration as it was, so that counts only now.
    if declared and not declared[1].lower().startswith(b"utf"):
        return check_encoding(declared[1].decode())
    if _is_western(sample):
        return "cp1252"
    raise UserError(
        f"{path}: not UTF-8, and its encoding is unclear. "
        "Name it, for example with encoding=cp1250, encoding=cp1251, encoding=mac_roman or encoding=gb18030."
    )


def check_encoding(name: str) -> str:
    """The canonical name of a text encoding."""
    try:
        "a".encode(name)
    except LookupError:
        raise UserError(f"encoding={name} is not known. Use a Python codec name such as utf-8 or cp1252.") from None
    return codecs.lookup(name).name.removesuffix("-sig")
