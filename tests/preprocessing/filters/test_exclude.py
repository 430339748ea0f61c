import csv
import gzip
import io
import json
import pickle
import random
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing.filters import exclude
from bertforge.preprocessing.filters.base import Dropped
from bertforge.preprocessing.filters.exclude import exclusion_filters
from bertforge.preprocessing.settings import PreprocessSettings

FIRST = "The keeper of the northern light didn't sleep, since a ship from Málaga was overdue that night."
SECOND = "Nobody in the village could say who had painted the old ferry such a loud shade of green."
TOKENS = [text.replace("n't", " n't").replace(",", " ,").replace(".", " .").split() for text in (FIRST, SECOND)]
ACROSS = " ".join(FIRST.split()[-8:] + SECOND.split()[:9])


def exclusion(*paths, ngram=13):
    (found,) = exclusion_filters(PreprocessSettings(exclude=list(map(str, paths)), exclude_ngram=ngram))
    return found


def verdicts(found, *texts):
    return found([text.split("\n") for text in texts], "auto", Counter())


def drops(found, *texts):
    return [isinstance(verdict, Dropped) for verdict in verdicts(found, *texts)]


@pytest.mark.parametrize("ngram", [3, 8, 13, 20])
def test_it_drops_what_a_set_of_tuples_does(ngram, save, monkeypatch):
    monkeypatch.setattr(exclude, "BLOCK_CHARACTERS", 3000)
    rng, words = random.Random(ngram), [f"w{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(60)]
    examples = [rng.choices(words, k=rng.randint(2, 30)) for _ in range(80)]
    documents = []
    for _ in range(600):
        at = rng.randrange(len(examples) - 1)
        quoted = (examples[at] + examples[at + 1] * rng.randint(0, 1))[rng.choice([0, 0, 1, 5]) :][: rng.randint(1, 30)]
        documents.append(rng.choices(words, k=rng.randint(0, 3)) + quoted + rng.choices(words, k=rng.randint(1, 3)))

    def runs(text, length):
        return {tuple(text[at : at + length]) for at in range(len(text) - length + 1)}

    known = set().union(*(runs(one, min(ngram, max(len(one), 8))) for one in examples))
    expected = [any(known & runs(one, length) for length in range(1, ngram + 1)) for one in documents]
    found = exclusion(
        save("".join(json.dumps({"q": " ".join(one)}) + "\n" for one in examples), "a.jsonl"), ngram=ngram
    )
    typed = [
        "".join(rng.choice([word, word.upper()]) + rng.choice([" ", ", ", "\n", "-"]) for word in one)
        for one in documents
    ]
    assert drops(pickle.loads(pickle.dumps(found)), *typed) == expected and 100 < sum(expected) < 580


def delimited(rows, **style):
    csv.writer(text := io.StringIO(), **style).writerows(rows)
    return text.getvalue()


def parquet(columns):
    pq.write_table(pa.table(columns), stored := io.BytesIO())
    return stored.getvalue()


FORMS = {
    "glue.tsv": f'index\tsentence1\tsentence2\n0\t"{FIRST}\t{SECOND}\n1\ta ragged row\n',
    "headless.txt": f"gj04\t{FIRST}\t{SECOND}\n",
    "fields.csv": delimited([("id", "a", "b"), (1, FIRST, SECOND)]),
    "excel.csv": delimited([("id", "a"), (1, FIRST), (2, SECOND)], delimiter=";").encode("utf-16"),
    "records.jsonl.gz": gzip.compress(f"{json.dumps({'q': FIRST})}\n{json.dumps({'r': SECOND})}\n".encode()),
    "choices.jsonl": json.dumps({"endings": [SECOND, FIRST, SECOND], "label": 1}),
    "tokens.jsonl": "\n".join(json.dumps({"tokens": tokens, "tags": [0] * len(tokens)}) for tokens in TOKENS),
    "squad.json": json.dumps({"data": [{"paragraphs": [{"context": FIRST, "qas": [{"question": SECOND}]}]}]}, indent=1),
    "nested.parquet": parquet({"context": [FIRST], "answers": [{"text": [SECOND], "start": [3]}]}),
    "eng.testa": "-DOCSTART- -X- O\n\n" + "\n".join("".join(f"{word} NN O\n" for word in one) for one in TOKENS),
    "tags.tsv": "\n".join("".join(f"{at}\t{word}\tO\n" for at, word in enumerate(one, 1)) for one in TOKENS),
    "ud.conllu": "\n".join(
        f"# text = {text}\n" + "".join(f"{at}\tword{at}\t_\tX" + "\t_" * 6 + "\n" for at in range(1, 9))
        for text in (FIRST, SECOND)
    ),
    "windows.txt": f"{FIRST}\r\n{SECOND}\r\n".encode("cp1252"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_task_gives_the_same_runs_and_none_across_texts(name, save):
    found = exclusion(save(FORMS[name], name))
    assert drops(found, f"Before. {FIRST} After.", SECOND, ACROSS) == [True, True, False]
    assert found.settings == exclusion(save(f"{SECOND}\n{FIRST}\n", "plain")).settings


@pytest.mark.parametrize(
    ("example", "typed"),
    [
        (FIRST, FIRST.upper().replace("'", "’").replace("Á", "A")),
        (FIRST, FIRST.replace("á", "a\u0301").replace("northern", "north\u00adern").replace(" ", "\u00a0")),
        ("he ca n't say -LRB- or can not -RRB- it 's long - term", "He can't say (or cannot): it's long-term."),
        (
            "Die Straße zum Fluß ist für die ﬁnnischen Gäste gesperrt",
            "DIE STRASSE ZUM FLUSS IST FUR DIE FINNISCHEN GASTE GESPERRT",
        ),
        (
            "那天 夜里 ， 守 灯塔 的 老人 一直 没有 睡 ， 因为 船 还 没 到",
            "据说那天夜里,守灯塔的老人一直没有睡。因为船还没到港。",
        ),
        ("คนเฝ้าประภาคารไม่ได้นอนทั้งคืนเพราะเรือยังมาไม่ถึงท่า", "เขาว่าคนเฝ้าประภาคารไม่ได้นอนทั้งคืน เพราะเรือยังมาไม่ถึงท่าเลย"),
    ],
)
def test_case_accents_punctuation_and_spacing_do_not_hide_a_quotation(example, typed, save):
    found = exclusion(save(json.dumps({"text": example}), "a.jsonl"))
    assert drops(found, "é" * 9, typed, typed[: len(typed) // 2], typed[len(typed) // 2 :]) == [
        False,
        True,
        False,
        False,
    ]


def test_short_texts_count_only_whole_and_stock_phrases_and_numbers_not_at_all(save):
    short, stock, numbers = (
        "Who kept the northern light in that hard winter?",
        "It is what it is.",
        "1 2 3 4 5 6 7 " * 3,
    )
    found = exclusion(save(f"{FIRST}\n{short}\n{stock}\n{numbers}\n中华人民共和国国务院\n", "dev.txt"))
    texts = f"She asked: {short} Well.", short.partition(" ")[2] + " Well.", stock, numbers, "中华人民共和国国务院"
    assert drops(found, *texts) == [True, False, False, False, False]
    assert found.lines() == [
        "exclude: dev.txt: 1 texts are looked for by any 13 words in a row; 1 shorter ones whole; "
        "3 not at all (under 8 words, or mostly numbers)"
    ]


def test_a_text_longer_than_a_block_loses_no_run(save):
    words = [f"w{n}" for n in range(60_000)]
    assert len(exclusion(save(" ".join(words), "book.txt")).hashes) == len(words) - 12


def test_a_drop_names_the_file_and_the_words_wherever_the_files_lie(tmp_path):
    for name, text in (("a/dev.txt", FIRST), ("b/dev.txt", SECOND), ("b/LICENSE.txt", ACROSS)):
        (path := tmp_path / "tasks" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    moved = shutil.copytree(tmp_path / "tasks", tmp_path / "other/place")
    found, again = exclusion(tmp_path / "tasks"), exclusion(moved / "b/dev.txt", moved / "*/d*.txt")
    expected = [Dropped("quotes b/dev.txt", " ".join(SECOND.lower().split()[:13])), [ACROSS]]
    assert verdicts(found, f"Café. {SECOND}\n{FIRST}", ACROSS) == verdicts(again, SECOND, ACROSS) == expected
    assert found.settings == again.settings != exclusion(moved / "a").settings


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"q": "fine"}\n{"q": broken}\n{"q": "fine"}\n', "a.jsonl, line 2: not valid JSON"),
        ("a.csv", 'id,text\n1,"never closed\n', "a.csv, line 2: the row is broken"),
        ("a.parquet", parquet({"text": [FIRST]})[:-20], "a.parquet, row 1: the file is damaged"),
        ("a.txt", "yes\nnot at all\n", "a.txt has no text of 8 words or more"),
    ],
)
def test_a_bad_file_is_refused(name, content, message, save):
    with pytest.raises(UserError, match=message):
        exclusion(save(SECOND, "good.txt"), save(content, name))


def test_too_much_text_is_refused(save, monkeypatch):
    monkeypatch.setattr(exclude, "MOST_RUNS", 8)
    with pytest.raises(UserError, match=r"with b.txt, the files have over 8 distinct runs"):
        exclusion(save(FIRST, "a.txt"), save(SECOND, "b.txt"))
