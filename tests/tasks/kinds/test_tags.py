"""Tagged words, however they are laid out and spelt."""

import numpy as np
import pandas
import pytest

from bertforge.files.errors import UnclearError, UserError
from bertforge.model.config import Head
from bertforge.tasks.kinds import catalogue
from bertforge.tasks.settings import TaskSettings

SENTENCES = [
    (("Io", "Marsh", "sailed", ",", "to", "Ulm"), ("B-PER", "I-PER", "O", "O", "O", "B-LOC")),
    (("Rain", "fell", "on", "New", "Quay", "#"), ("O", "O", "O", "B-LOC", "I-LOC", "O")),
] * 3
NAMES = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
LISTS = pandas.DataFrame(
    {"id": range(6), "tokens": [[*words] for words, _ in SENTENCES], "ner_tags": [[*tags] for _, tags in SENTENCES]}
)
NUMBERED = LISTS.assign(ner_tags=[[*map(NAMES.index, tags)] for _, tags in SENTENCES])
WORDS = LISTS.explode(["tokens", "ner_tags"]).set_axis(["sentence_id", "Word", "Tag"], axis=1)


def by_word(line, header="", between="\n", comment="", respell=str):
    blocks = (
        comment
        + "".join(
            line.format(n=n, word=word, tag=respell(tag)) + "\n"
            for n, (word, tag) in enumerate(zip(*one, strict=True), 1)
        )
        for one in SENTENCES
    )
    return header + between.join(blocks)


def read(path, labelled=True, **keys):
    data = catalogue.make_task("ner", TaskSettings(**keys)).read(path, labelled)
    return [(example.texts, example.target) for example in data.examples]


FORMS = {
    "two columns": by_word("{word} {tag}"),
    "cr cr lf": by_word("{word} {tag}").replace("\n", "\r\r\n"),
    "a header": by_word("{word}\t{tag}", "Token\tLabel\n"),
    "numbered, with comments": by_word("{n}\t{word}\t{tag}", comment="#\ta source\t[2031]\n"),
    "a nested level": by_word("{n}\t{word}\t{tag}\tO").replace("Quay\tI-LOC\tO", "Quay\tI-LOC\tB-PART"),
    "a document's name first": by_word("doc7 {n} {word} NN B-NP {tag}"),
    "csv": by_word('"{word}",{tag}', "word,tag\n", ",\n"),
    "spaces after semicolons": by_word("{word}; {tag}", "word; tag\n").replace(",; ", '","; '),
    "semicolons": by_word("{word};{tag}", "word;tag\n"),
    "sentence numbers": WORDS.to_csv(index=False),
    "numbers at the first words": WORDS.assign(
        sentence_id=("Sentence: " + WORDS.sentence_id.astype(str)).mask(WORDS.index.duplicated())
    ).to_csv(index=False, header=["Sentence #", "Word", "Tag"]),
    "a json line a word": WORDS.to_json(orient="records", lines=True),
    "json lines": LISTS.to_json(orient="records", lines=True),
    "parquet": LISTS.to_parquet(),
    "lists in csv": LISTS.to_csv(index=False),
    "arrays in tsv": LISTS.map(np.array).to_csv(index=False, sep="\t"),
    "strings": "sentence\ttags\n" + "".join(f"{' '.join(words)}\t{' '.join(tags)}\n" for words, tags in SENTENCES),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_layout_gives_the_same_words_and_tags(form, save):
    path = save(FORMS[form])
    assert read(path) == SENTENCES
    if form != "strings":  # which is then running text
        assert read(path, labelled=False) == [(words, None) for words, _ in SENTENCES]


def test_columns_are_the_users_to_name(save):
    path = save(by_word("{word}\tx{n}\t{tag}\tO").replace("O\tO", "O\tB-ACT", 1))
    with pytest.raises(UnclearError, match='several columns hold entities: "3", "4"'):
        read(path)
    assert read(path, label_column="3") == SENTENCES
    assert read(path, text_column="2", label_column="3")[0][0] == tuple(f"x{n}" for n in range(1, 7))
    with pytest.raises(UserError, match="text_column=word is not one of its columns"):
        read(path, text_column="word")


def test_numbered_tags_take_their_names_from_the_file_or_the_user(save, tmp_path):
    import datasets

    path = save(NUMBERED.to_json(orient="records", lines=True))
    with pytest.raises(UnclearError, match="label_names="):
        read(path)
    assert read(path, label_names=NAMES) == SENTENCES
    stored = datasets.Dataset.from_pandas(NUMBERED).cast_column(
        "ner_tags", datasets.List(datasets.ClassLabel(names=NAMES))
    )
    stored.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == SENTENCES


def test_a_bad_line_costs_its_sentence_alone(save):
    for content in (FORMS["two columns"].replace("fell O", "fell", 1), FORMS["json lines"].replace('"fell",', "", 1)):
        assert read(save(content), skip_bad=True) == [SENTENCES[0], *SENTENCES[2:]]


def test_lines_of_running_text_are_not_taken_for_columns(save):
    assert read(save("Io sailed home\nRain fell today\n"), labelled=False) == [
        (("Io", "sailed", "home"), None),
        (("Rain", "fell", "today"), None),
    ]


@pytest.mark.parametrize(
    ("respell", "labels"),
    [
        (str.lower, ("O", "B-loc", "I-loc", "B-per", "I-per")),
        (lambda tag: "0" if tag == "O" else tag.replace("-", "_"), ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")),
        (lambda tag: tag[0], ("O", "B", "I")),
        (lambda tag: tag[2:] or "O", ("LOC", "O", "PER")),
    ],
)
def test_entities_are_scored_in_any_spelling(respell, labels, save):
    task = catalogue.make_task("ner", TaskSettings())
    data = task.read(save(by_word("{word} {tag}", respell=respell)), True)
    assert (head := task.new_head(data)).labels == labels
    # Of the 9 entities, each "New Quay" is cut short.
    predicted = [([respell(tag.replace("I-LOC", "O")) for tag in tags], None) for _, tags in SENTENCES]
    assert task.score(data, predicted, head)["f1"] == pytest.approx(100 * 6 / 9)


def test_a_files_spelling_need_not_be_the_models(save):
    task, head = catalogue.make_task("ner", TaskSettings()), Head("tokens", tuple(NAMES))
    data = task.read(save(by_word("{word} {tag}", respell=str.lower)), True)
    assert task.score(data, [(tags, None) for _, tags in SENTENCES], head)["f1"] == 100
    assert task.score(data, task.trivial(data, head), head)["f1"] == 0
