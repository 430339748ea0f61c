"""Web pages around given texts, and WARC files of them as a crawler writes them."""

import gzip
import html
import random
import uuid

HTML = "Content-Type: text/html; charset=utf-8"


def web_page(text, seed=0, head='<meta charset="utf-8">'):
    """Each line of the text is a paragraph. Around them are about 20 kB of scripts, menus and a footer."""
    rng = random.Random(seed)
    script = ";".join(f"var v{rng.getrandbits(24):x}=f({rng.random():.6f})<1" for _ in range(400))
    links = [f'<li class="item"><a href="/t/{rng.getrandbits(32):x}">Topic {at}</a></li>' for at in range(150)]
    paragraphs = "\n".join(f"<p>{html.escape(line)}</p>" for line in text.split("\n") if line.strip())
    return (
        f"<!DOCTYPE html>\n<html><head>{head}<title>A site</title><style>p{{margin:0}}</style>"
        f'<script>{script}</script></head>\n<body><nav class="menu"><ul>{"".join(links[:100])}</ul></nav>\n'
        f'<div class="wrapper"><main><article>\n{paragraphs}\n</article></main></div>\n'
        f"<footer><ul>{''.join(links[100:])}</ul>All rights reserved.</footer></body></html>\n"
    )


def record_id(number):
    return f"urn:uuid:{uuid.UUID(int=number)}"


def warc_record(kind, body, number=0, *headers):
    content_type = f"application/http; msgtype={kind}" if kind in ("request", "response") else "application/warc-fields"
    lines = [
        *("WARC/1.0", f"WARC-Type: {kind}", "WARC-Date: 2024-05-18T01:58:10Z"),
        f"WARC-Record-ID: <{record_id(number) if kind == 'response' else uuid.uuid5(uuid.UUID(int=number), kind).urn}>",
        f"WARC-Target-URI: https://site{number % 97}.example/page/{number}",
        *(
            headers
            if any(one.startswith("Content-Type") for one in headers)
            else [*headers, f"Content-Type: {content_type}"]
        ),
        f"Content-Length: {len(body)}",
    ]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body + b"\r\n\r\n"


def response(body, *headers, status="200 OK"):
    return "\r\n".join([f"HTTP/1.1 {status}", "Server: nginx", *headers, "", ""]).encode() + body


def write_warc(path, texts, page=web_page):
    """A page for each text, with the id `record_id(its number)`. A name that ends in .gz gets a gzip for each record.

    As in a crawl, each page has its request and its metadata, and there are redirects and images among them.
    """
    pack = (lambda record: gzip.compress(record, 6, mtime=0)) if path.suffix == ".gz" else bytes
    with path.open("wb") as file:
        file.write(pack(warc_record("warcinfo", b"software: a crawler\r\n")))
        for number, text in enumerate(texts):
            body = page(text, number).encode()
            records = [
                warc_record("request", f"GET /page/{number} HTTP/1.1\r\nHost: site.example\r\n\r\n".encode(), number),
                warc_record("response", response(body, HTML, f"Content-Length: {len(body)}"), number),
                warc_record("metadata", b"fetchTimeMs: 258\r\n", number),
            ]
            if number % 20 == 19:
                image = response(b"\x89PNG" + random.Random(number).randbytes(2000), "Content-Type: image/png")
                records.append(warc_record("response", image, 1 << 32 | number))
                records.append(warc_record("response", response(b"", HTML, status="301 Moved"), 1 << 33 | number))
            file.writelines(map(pack, records))
    return path
