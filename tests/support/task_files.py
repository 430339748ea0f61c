"""Small task files in words of the test vocabulary, with targets that a model can learn."""

import csv
import json
import random

WORDS = ["the", "object", "value", "class", "name", "type", "function", "method", "list", "statement", "is", "of"]


def sentence(rng, most=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(3, most)))


def write_csv(path, rows, separator=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)


def write_task_files(folder, count=64):
    rng = random.Random(0)
    moods = [("good", "true"), ("bad", "false"), ("=mixed", "none")]
    reviews = [(f"{sentence(rng)} {word}", label, f"p{n // 4}") for n in range(count) for label, word in [moods[n % 3]]]
    write_csv(folder / "reviews.csv", [("review", "sentiment", "product"), *reviews])
    # Every label is wrong here, so a model scores lower the more it learns from the file above.
    wrong = {"good": "bad", "bad": "=mixed", "=mixed": "good"}
    mislabelled = [(review, wrong[label], product) for review, label, product in reviews]
    write_csv(folder / "mislabelled.csv", [("review", "sentiment", "product"), *mislabelled])
    pairs = [(n, sentence(rng), sentence(rng) + " true" * (n % 2), n % 2) for n in range(count)]
    for task, label in (("MRPC", "Quality"), ("STS-B", "score")):
        for split in ("train", "dev", "test"):
            rows = [("index", "sentence1", "sentence2", label), *pairs]
            write_csv(folder / f"glue/{task}/{split}.tsv", [row[: 3 + (split != "test")] for row in rows], "\t")

    tags = {"object": "B-THING", "class": "B-KIND", "body": "I-KIND"}
    lines = [
        "\n".join(
            f"{word} X {tags.get(word, 'O')}" for word in sentence(rng, 60).replace("class", "class body").split()
        )
        for _ in range(count)
    ]
    (folder / "conll").mkdir()
    for name in ("eng.train", "eng.testa", "eng.testb"):
        (folder / "conll" / name).write_text("-DOCSTART- X O\n\n" + "\n\n".join(lines))

    paragraphs = []
    for n in range(count):
        before, answer = sentence(rng, 70), "" if n % 4 == 0 else rng.choice(["True", "False None"])
        answers = [{"text": answer, "answer_start": len(before) + 2}] * bool(answer)
        question = {"id": f"q{n}", "question": sentence(rng, 5), "answers": answers, "is_impossible": not answer}
        paragraphs.append({"context": f"{before}  {answer} {sentence(rng)}", "qas": [question]})
    (folder / "squad").mkdir()
    for split in ("train", "dev"):
        (folder / f"squad/{split}-v2.0.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))

    choices = [
        (sentence(rng), *(sentence(rng) + " true" * (at == n % 3) for at in range(3)), n % 3) for n in range(count)
    ]
    for split in ("train", "val"):
        write_csv(folder / f"swag/{split}.csv", [("sent1", "ending0", "ending1", "ending2", "label"), *choices])

    topics = [[word for at, word in enumerate(("true", "false", "none")) if n >> at & 1] for n in range(count)]
    tagged = [(" ".join([sentence(rng, 4), *own]), ";".join(own).upper()) for own in topics]
    (folder / "topics.json").write_text(
        json.dumps({split: [{"text": text, "tags": tags} for text, tags in tagged] for split in ("train", "valid")})
    )
    return folder
