"""Reading text files as people save them: compressed or not, in any encoding, with any line ends."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from bertforge.files import stores
from bertforge.files.archives import Readable, Unpacked, first_bytes
from bertforge.files.errors import UserError
from bertforge.files.stores import Location

UNDECODED = re.compile("[\udc80-\udcff]")  # how a byte that the encoding does not allow is read
BOM = "\ufeff"  # joined files have one at each seam
LONGEST_RECORD = 1 << 26  # characters
TOO_LONG = f"the record is over the limit of {LONGEST_RECORD:,} characters. Split it."
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_SAMPLE_BYTES = 1 << 21
# Given every encoding to choose from, the library takes most English and French books in Latin-1 for cp1250.
_GUESSED = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class BinaryFileError(UserError):
    """In an archive, such a file is passed over."""


def has_surrogates(text: str) -> bool:
    """Undecoded bytes, or halves of emoji. This is several times as fast as a search."""
    try:
        text.isascii() or text.encode("utf-16-le")
    except UnicodeEncodeError:
        return True
    return False


def check_encoding(name: str) -> str:
    """The canonical name of a text encoding."""
    try:
        "a".encode(name)
    except LookupError:
        raise UserError(f"encoding={name} is not known. Use a Python codec name such as utf-8 or cp1252.") from None
    return codecs.lookup(name).name.removesuffix("-sig")


def _plain_line_ends(text: str) -> str:
    """Windows makes CR CR LF of a CR LF that is written in text mode."""
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text


def _guess_encoding(sample: bytes) -> str:
    # charset-normalizer goes by how a text looks, and takes UTF-8 with a few symbols, such as ± or ✓, for cp1252.
    text = sample.decode("utf-8", "ignore")
    bad = len(sample) - len(text.encode())
    if (not bad or bad <= len(text) - len(text.encode("ascii", "ignore"))) and "\0" not in text[:100]:
        return "utf-8"
    import charset_normalizer

    match = charset_normalizer.from_bytes(sample, cp_isolation=_GUESSED).best()
    return match.encoding if match else "utf-8"  # whose first bad byte then asks for encoding=


class TextFile:
    def __init__(self, path: Readable, encoding: str = "auto") -> None:
        sample = first_bytes(path, _SAMPLE_BYTES)
        self.path, self.is_cut, self._is_guessed = path, len(sample) == _SAMPLE_BYTES, encoding == "auto"
        if self.is_cut:  # between two characters, whatever the encoding
            sample = sample[: next((at for at in range(len(sample), 0, -4) if sample[at - 1] < ord("0")), None)]
        self.encoding = check_encoding(_guess_encoding(sample) if self._is_guessed else encoding)
        # What the file is judged by.
        self.start = _plain_line_ends(sample.decode(self.encoding, "replace")).replace(BOM, "")
        self.position = 0  # how far reading has come in the file as it is stored
        controls = _CONTROL.findall(self.start, 0, 4000)
        self.is_binary = sample.startswith(b"%PDF-") or len(controls) > 0.01 * len(self.start[:4000])
        if self._is_guessed and self.is_binary:
            raise BinaryFileError(
                f"{path}: this is a binary file, such as a zip, tar, Office or PDF file, and not text. "
                "Unpack it, save it as CSV or plain text, or leave it out."
            )

    def doubt(self) -> str | None:
        """What to say of the file if the encoding is a guess that the bytes cannot confirm."""
        if not self._is_guessed or self.encoding in ("utf-8", "utf-16", "utf-32"):
            return None
        words = [word for word in self.start.split() if not word.isascii()]
        shown = ", ".join(f'"{word[:20]}"' for word in list(dict.fromkeys(words))[:6])
        return f"is not UTF-8. As {self.encoding} it has {shown}: if that looks wrong, set encoding=..."

    def blocks(self) -> Iterator[str]:
        """The whole text, with every line end as LF, and with any BOM."""
        with Unpacked(self.path) as unpacked:
            held = ""
            try:
                # Escaping bad bytes, rather than raising, lets the reader name the line that holds them.
                for block in codecs.iterdecode(unpacked.blocks(), self.encoding, "surrogateescape"):
                    text, self.position = held + block, unpacked.position
                    held = "\r" * min(len(text) - len(text.rstrip("\r")), 2)  # an LF may follow
                    yield _plain_line_ends(text.removesuffix(held))
            except UnicodeError as error:
                raise UserError(f"{self.path}: not valid {self.encoding} ({error}). Set encoding=...") from None
            yield _plain_line_ends(held)

    def undecoded(self, text: str) -> str | None:
        """What to say of the first byte in `text` that the encoding does not allow."""
        if not has_surrogates(text) or not (bad := UNDECODED.search(text)):
            return None
        remedy = "Mend the file, or name its encoding, such as encoding=cp1250, cp1251, mac_roman or gb18030."
        return f"byte 0x{ord(bad[0]) & 0xFF:02x} is not valid {self.encoding}. {remedy}"

    def unchecked_lines(self) -> Iterator[tuple[int, str]]:
        """(number from 1, line without its end). A line may hold undecoded bytes."""
        number, begun = 1, list[str]()
        for block in self.blocks():
            *ended, rest = block.split("\n")
            if ended:
                ended[0], begun = "".join([*begun, ended[0]]), []
            yield from enumerate((line.lstrip(BOM) for line in ended), number)
            number += len(ended)
            begun.append(rest)
            if sum(map(len, begun)) > LONGEST_RECORD:
                raise self.error(number, TOO_LONG)
        if "".join(begun).lstrip(BOM):
            yield number, "".join(begun).lstrip(BOM)

    def lines(self) -> Iterator[tuple[int, str]]:
        for number, line in self.unchecked_lines():
            if problem := self.undecoded(line):
                raise self.error(number, problem)
            yield number, line

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {message}")


def read_lines(path: Readable) -> list[str]:
    """The lines of a small file, without their ends."""
    return [line for _, line in TextFile(path).lines()]


def read_json(path: Location) -> dict[str, Any]:
    try:
        value = json.loads(stores.read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid JSON ({error}). Restore the file from its source.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object. Restore the file from its source.")
    return value
