"""HTTP responses as a crawler stores them.

Common Crawl and others undo the encodings but may leave their headers, so a body is decoded only if it looks encoded.
fastwarc's own decoding goes by the headers, and has no limit on growth.
"""

import io
import re
import zlib

from bertforge.preprocessing.readers.web.limits import LARGEST_PAGE, TOO_LARGE, LeftOutError

NOT_HTML, NOT_OK = "pages that are not HTML", "pages whose HTTP status is not 200"
TRUNCATED, UNDECODABLE = "truncated pages", "pages whose compression is damaged or unknown"
LONGEST_HEAD = 1 << 16
_STATUS = re.compile(rb"HTTP/[\d.]+ +(\d{3})")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_HEADER = re.compile(r"\n(content-(?:type|length|encoding)|transfer-encoding) *:([^\r\n]*)")
_CHUNK = re.compile(rb"(?:\r?\n)?([0-9a-fA-F]{1,16})[ \t]*(?:;[^\r\n]{0,200})?\r?\n")
_MARKUP = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|meta|title|script|div|p|h1)")


def split_response(record: bytes, start: int = 0) -> tuple[dict[str, str], bytes]:
    """(the headers that matter, in lower case; the body) of a response with status 200."""
    while (status := _STATUS.match(record, start)) and (end := _END_OF_HEAD.search(record, start, LONGEST_HEAD)):
        if status[1] == b"200":
            head = record[start : end.end()].decode("latin-1").lower()
            return {name: value.strip() for name, value in _HEADER.findall(head)}, record[end.end() :]
        if not status[1].startswith(b"1"):  # after which the real one follows
            break
        start = end.end()
    raise LeftOutError(NOT_HTML if not status else TRUNCATED if status[1] == b"200" else NOT_OK)


def may_be_html(content_type: str) -> bool:
    return content_type.partition(";")[0].partition(",")[0].strip() in ("text/html", "application/xhtml+xml", "")


def charset_in(content_type: str) -> str:
    return found[1] if (found := re.search(r"""charset\s*=[\s"']*([\w:-]+)""", content_type)) else ""


def _without_chunks(body: bytes) -> bytes:
    parts, at = list[bytes](), 0
    while chunk := _CHUNK.match(body, at):
        if not (size := int(chunk[1], 16)):
            return b"".join(parts)
        at = min(chunk.end() + size, len(body))
        parts.append(body[chunk.end() : at])
    raise LeftOutError(TRUNCATED)


def _inflated(body: bytes, window: int) -> tuple[bytes, bool]:
    decoder = zlib.decompressobj(window)
    return decoder.decompress(body, LARGEST_PAGE + 1), decoder.eof


def _decompressed(body: bytes, coding: str) -> tuple[bytes, bool]:
    """(no more than is needed to see that it is too large, whether that is all of it)"""
    if body.startswith(b"\x1f\x8b"):
        return _inflated(body, 31)
    if coding == "deflate":  # with or without its wrapper
        return _inflated(body, 15 if body[0] & 15 == 8 and int.from_bytes(body[:2]) % 31 == 0 else -15)
    if coding == "br":
        import brotli  # type: ignore[import-untyped]

        decoder = brotli.Decompressor()
        return decoder.process(body, output_buffer_limit=LARGEST_PAGE + 1), decoder.is_finished()
    if coding == "zstd":
        from xopen import xopen

        return xopen(io.BytesIO(body), "rb", threads=0, format="zst").read(LARGEST_PAGE + 1), True
    raise ValueError(coding)


def page_of(headers: dict[str, str], body: bytes) -> bytes:
    """The page's own bytes."""
    length, transfer = headers.get("content-length", ""), headers.get("transfer-encoding", "")
    if "chunked" in transfer and _CHUNK.match(body):
        body = _without_chunks(body)
    elif re.fullmatch(r"[0-9]{1,18}", length) and len(body) < int(length) and b"</html" not in body[-1000:].lower():
        raise LeftOutError(TRUNCATED)
    codings = re.findall(r"gzip|deflate|br\b|zstd|compress", f"{headers.get('content-encoding', '')} {transfer}")
    for coding in reversed(codings[:3]):
        if not body or _MARKUP.match(body):
            break
        try:
            body, is_whole = _decompressed(body, coding)
        except Exception as error:  # each decompressor has its own kinds
            raise LeftOutError(TRUNCATED if isinstance(error, EOFError) else UNDECODABLE) from None
        if len(body) > LARGEST_PAGE or not is_whole:
            raise LeftOutError(TOO_LARGE if len(body) > LARGEST_PAGE else TRUNCATED)
    is_wide = body.startswith((b"\xff\xfe", b"\xfe\xff")) or "utf-16" in headers.get("content-type", "")
    is_binary = body.startswith(b"%PDF-") or (body.count(0, 0, 1000) > 2 and not is_wide)
    if is_binary or not (headers.get("content-type") or _MARKUP.match(body)):
        raise LeftOutError(NOT_HTML)
    return body
