"""Random tables, some of whose records are damaged: each record is used unchanged or counted, in corpora and tasks."""

import csv
import gzip
import io
import json
import random
from collections import Counter

import pytest

from bertforge.preprocessing.readers.sections import BROKEN_RECORDS
from bertforge.tasks.kinds import catalogue
from bertforge.tasks.settings import TaskSettings
from support.corpora import prose, read

ODD = [
    ",",
    ", ",
    ";",
    " | ",
    '"',
    ' "so" ',
    '""',
    "'",
    "\t",
    "\n",
    "\\",
    "\\neq",
    "é",
    "海",
    "😀",
    "{",
    "]",
    "NaN",
    "1,5",
]
BAD_BYTE = "\udce9"


def random_text(rng):
    words = prose(rng, rng.randint(1, 4)).split(" ")
    for _ in range(rng.choice([0, 0, 1, 3])):
        words[rng.randrange(len(words) - 1)] += rng.choice(ODD)
    return " ".join(words) + " Déjà vu, naïve café."


def json_record(fields, damage, style):
    if damage == "no text":
        fields = {name: value for name, value in fields.items() if name != style["text"]}
    elif damage == "not text":
        fields = fields | {style["text"]: {"a": 1}}
    written = json.dumps(fields, ensure_ascii=style["ascii"], indent=style["indent"])
    return written[:-1] + ", oops}" if damage == "syntax" else written


def write_json(rng, records, damages, text_name, as_lines):
    style = {"text": text_name, "ascii": rng.random() < 0.5, "indent": None if as_lines else rng.choice([None, 1, 4])}
    written = [json_record(*one, style) for one in zip(records, damages, strict=True)]
    if as_lines:
        return "\n".join(written) + rng.choice(["", "\n", "\n\n"])
    comma, half = rng.choice([",", ", ", ",\n"]), len(written) // 2
    listed, first, second = (f"[{comma.join(part)}]" for part in (written, written[:half], written[half:]))
    return rng.choice(
        [
            listed,
            f'{{"version": 1, "rows": {listed}}}',
            f'{{\n"people": [{{"name": "Io Marsh"}}], "posts": {listed}, "total": 3}}',
            f'{{"reply": {{"found": 2, "docs": {listed}}}}}',
            f'{{"spring": {first}, "autumn": {second}}}',
            "{" + comma.join(f'"{at}": {one}' for at, one in enumerate(written)) + "\n}",
        ]
    )


def write_delimited(rng, records, damages, text_name, separator):
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])

    def line(cells):
        csv.writer(written := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n").writerow(cells)
        return written.getvalue()

    lines = [rng.choice(["", "", "Exported for the board\n", "Our survey\n\n"]), line(records[0])]
    for fields, damage in zip(records, damages, strict=True):
        cells = list(fields.values())
        if damage == "syntax":
            lines.append(f'7{separator}"a quote that never closes{separator}x\n')
        else:
            lines.append(line({"no text": cells[:1], "not text": [*cells, "one too many"]}.get(damage, cells)))
        lines.append(rng.choice([""] * 20 + ["\n", separator * (len(cells) - 1) + "\n"]))
    return "".join(lines)


def random_table(seed, form, folder):
    """(the file, the sound records' texts and labels, how many are damaged, the encoding to name)"""
    rng = random.Random(f"{form} {seed}")
    text_name, label_name = rng.choice(["text", "Body", "remarks"]), rng.choice(["label", "Class", "mood"])
    names = [*rng.sample(["id", "when", "score_id"], rng.randint(0, 2)), text_name, label_name]
    rng.shuffle(names)
    count, rate = rng.randint(20, 150), rng.choice([0, 0.03, 0.1])
    damages = [
        rng.choice(["syntax", "no text", "not text", "byte"]) if rng.random() < rate else None for _ in range(count)
    ]
    records = []
    for at, damage in enumerate(damages):
        text = random_text(rng) + "<bad byte>" * (damage == "byte")
        values = {"id": at, "when": f"2031-01-{at % 28 + 1:02} {at}s", "score_id": f"x{at}"}
        values |= {text_name: text, label_name: rng.choice(["glad", "sad", "so-so"])}
        records.append({name: values[name] for name in names})
    if form in ("json", "jsonl"):
        content = write_json(rng, records, damages, text_name, form == "jsonl")
    else:
        content = write_delimited(rng, records, damages, text_name, "\t" if form == "tsv" else rng.choice(",;"))
    content = rng.choice(["", "\ufeff"]) + content.replace("<bad byte>", BAD_BYTE)
    saved = content.replace("\n", rng.choice(["\n", "\r\n"])).encode(errors="surrogateescape")
    (path := folder / f"table.{form}").write_bytes(rng.choice([bytes, bytes, gzip.compress])(saved))
    sound = [(one[text_name], one[label_name]) for one, damage in zip(records, damages, strict=True) if not damage]
    return path, sound, count - len(sound), "utf-8" if "byte" in damages else "auto"


@pytest.mark.parametrize("form", ["json", "jsonl", "csv", "tsv"])
@pytest.mark.parametrize("seed", range(40))
def test_used_plus_counted_is_what_was_written_and_the_used_text_is_unchanged(seed, form, tmp_path):
    path, sound, damaged, encoding = random_table(seed, form, tmp_path)

    documents = read(
        path, random.Random(seed).choice([None, 5000]), dropped := Counter(), skip_bad=True, encoding=encoding
    )
    assert documents == [[line.strip() for line in text.split("\n") if line.strip()] for text, _ in sound]
    assert dropped[BROKEN_RECORDS] == damaged

    data = catalogue.make_task("classify", TaskSettings(skip_bad=True, encoding=encoding)).read(path, labelled=True)
    assert [(*example.texts, example.target) for example in data.examples] == sound
    assert len(data.skipped) + data.left_out["rows with no label"] == damaged
