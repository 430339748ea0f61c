import json
import pickle
import shlex

import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing.filter_settings import FilterSettings
from bertforge.preprocessing.filters.applying import apply_filters
from bertforge.preprocessing.filters.chain import chosen_filters
from support.commands import REPOSITORY, bertforge, error_of
from support.filtering import documents_of, filtered, real_texts

SOURCE = """import numpy as np

def keep(document):
    if document.url.endswith("/1"):
        return f"blocked site: {document.id}"
    return np.bool_("spam" not in document.text)
"""
TEXTS = ["Fine.\n\nVery.", "Blocked.", "Some\nspam."]


def chosen(name):
    return chosen_filters(FilterSettings(filters=[name]))


@pytest.mark.parametrize("name", ["mine.py:keep", "own_filters.mine:keep"])
def test_a_function_sees_text_id_and_url_and_may_give_a_reason(name, tmp_path, monkeypatch):
    (folder := tmp_path / "own_filters").mkdir()
    (folder / "mine.py").write_text(SOURCE)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(tmp_path)
    result = filtered(TEXTS, filters=[name])
    assert result.kept == [["Fine.", "Very."]]
    assert [one[1:] for one in result.rejected] == [(name, "blocked site", "1"), (name, "returned False", "")]

    (before,) = chosen(name)
    settings = before.settings
    (folder / "mine.py").write_text(SOURCE.replace("spam", "ham"))
    assert chosen(name)[0].settings != settings


def test_a_file_travels_with_the_filter_and_its_folder_does_not_matter(tmp_path):
    paths = [tmp_path / folder / "mine.py" for folder in "ab"]
    for path in paths:
        path.parent.mkdir()
        path.write_text("\ufeff" + SOURCE, newline="\r\n")
    (first,), (second,) = (chosen(f"{path}:keep") for path in paths)
    assert (first.name, first.settings) == (second.name, second.settings)
    pickled = pickle.dumps(first)
    paths[0].unlink()
    assert len(apply_filters(documents_of(TEXTS), [pickle.loads(pickled)]).kept) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read .*mine.py: No such file"),
        ("def other(document): ...", "has no function keep. It has other"),
        ("\ndef keep(document:\n", "SyntaxError in line 2"),
        ("\nimport not_installed", "ModuleNotFoundError in line 2.*installed for every worker"),
        ("def keep(text, url): ...", r"keep \(line 1\) must take one argument"),
    ],
)
def test_a_function_that_cannot_be_called_is_refused_before_any_work(source, message, tmp_path):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        chosen(f"{tmp_path}/mine.py:keep")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pass", "returned None. Return True"),
        ("return 1", "returned 1"),
        ("return ''", "returned ''"),
        ("return document.text", "returned 'Blocked.'"),
        ("return {}['x']", "raised KeyError in line 5: 'x'"),
        ("raise SystemExit", "raised SystemExit in line 5"),
    ],
)
def test_a_wrong_answer_names_the_function_its_line_and_the_document(line, message, tmp_path):
    (tmp_path / "mine.py").write_text(f"\ndef keep(document):\n  if document.id == '0':\n    return True\n  {line}\n")
    with pytest.raises(UserError, match=rf"document 1, which starts 'Blocked.', .*mine.py:keep \(line 2\) {message}"):
        filtered(TEXTS, filters=[f"{tmp_path}/mine.py:keep"])


def test_the_guides_function_runs_on_workers_and_an_edit_makes_another_job(vocab, tmp_path):
    guide = (REPOSITORY / "docs/guides/filters.md").read_text().partition("`my_filters.py`:\n\n```python\n")[2]
    source, _, rest = guide.partition("```")
    (tmp_path / "my_filters.py").write_text(source)
    (tmp_path / "vocab").symlink_to(vocab)
    (tmp_path / "crawl").mkdir()
    for part, site in enumerate(["example.org", "casino.example"]):
        texts = real_texts("parquet/test1.parquet")[10 * part : 10 * part + 10]
        rows = [json.dumps({"text": text, "url": f"https://{site}/a"}) + "\n" for text in texts]
        (tmp_path / f"crawl/{part}.jsonl").write_text("".join(rows))
    _, *words = shlex.split(rest.partition("```sh\n")[2].partition("```")[0].replace("\\\n", ""))
    words += ["workers=2", "dupe_factor=1", "language=en"]
    assert "blocked site" in bertforge(*words, cwd=tmp_path).stderr
    manifest = (tmp_path / "data/shards/manifest.json").read_text()
    assert list(dict(json.loads(manifest)["settings"]["filters"])) == ["gopher", "my_filters.py:keep"]

    (tmp_path / "my_filters.py").write_text("def keep(document):\n    print('seen')\n")
    assert "filters" in error_of(*words, cwd=tmp_path)
    assert "keep (line 1) returned None" in error_of(*words, "out=other", "skip_bad=true", cwd=tmp_path)
