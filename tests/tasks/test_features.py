import json
import random
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from bertforge.tasks.api import Bert, UserError
from bertforge.tasks.commands import embed
from bertforge.tasks.data.rows import Windows
from bertforge.tasks.settings import EmbedSettings
from support.commands import bertforge, execute, hub_model, shared_corpus
from support.task_files import sentence, write_csv


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "texts", "masked"),
    [
        ("bert-base-uncased", ["The quick brown fox isn't jumping.", "Hi"], "[MASK] is the capital of [MASK]."),
        (
            "bert-base-multilingual-cased",
            ["Gregor erwachte aus Träumen.", "今天天气很好。"],
            "Die [MASK] 北京是中[MASK]的首都",
        ),
    ],
)
@torch.no_grad()
def test_states_and_filled_masks_match_transformers(name, texts, masked):
    ours = Bert(name := hub_model(f"google-bert/{name}"), device="cpu")
    tokenizer, peer = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.BertForPreTraining.from_pretrained(name),
    )
    for pairs, max_len in ((None, 512), (texts[::-1], 11)):
        inputs = tokenizer(texts, pairs, padding=True, truncation=True, max_length=max_len, return_tensors="pt")
        expected, found = peer.bert(**inputs, output_hidden_states=True), ours.encode(texts, pairs, max_len)
        assert torch.equal(found.input_ids, inputs.input_ids) and torch.equal(
            found.attention_mask, inputs.attention_mask
        )
        assert found.truncated == 2 * bool(pairs) and found.last_hidden_state is found.hidden_states[-1]
        states = [state * inputs.attention_mask[..., None] for state in expected.hidden_states]
        torch.testing.assert_close(
            [*found.hidden_states, found.pooler_output], [*states, expected.pooler_output], atol=1e-3, rtol=0
        )
    np.testing.assert_allclose(ours.embed(texts)[1:], ours.embed(texts[1:]), atol=1e-5)

    inputs = tokenizer(masked, return_tensors="pt")
    best = peer(**inputs).prediction_logits[inputs.input_ids == tokenizer.mask_token_id].softmax(-1).topk(3)
    for found, ids, chances in zip(ours.fill_mask(masked, 3), best.indices.tolist(), best.values.tolist(), strict=True):
        assert dict(found) == pytest.approx(
            dict(zip(tokenizer.convert_ids_to_tokens(ids), chances, strict=True)), abs=1e-3
        )


@pytest.mark.slow
def test_a_published_tagger_gets_its_reference_score(tmp_path):
    sentences = [
        one
        for one in shared_corpus("conll2003/eng.testb", "tasks").read_text().split("\n\n")
        if "-DOCSTART-" not in one
    ]
    (tmp_path / "first").write_text("\n\n".join(sentences[:300]))
    bertforge(
        "evaluate", "task=ner", f"init={hub_model('dslim/bert-base-NER')}", f"data={tmp_path}/first", f"out={tmp_path}"
    )
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["examples"] == 300 and scores["f1"] == pytest.approx(95.160, abs=0.005)


@pytest.mark.parametrize("seed", range(10))
def test_windows_own_each_token_once_and_where_it_has_most_context(seed):
    rng = np.random.default_rng(seed)
    lengths, room = rng.integers(0, 200, 20), int(rng.integers(2, 40))
    windows = Windows.over(lengths, room, int(rng.integers(50)) or None)
    for text, length in enumerate(lengths):
        own = np.flatnonzero(windows.texts == text)
        owners = np.repeat(own, windows.own_lengths[own])
        assert len(own) and len(owners) == length and windows.lengths[own].max() <= room
        for token, owner in enumerate(owners):
            context = np.minimum(token - windows.starts, windows.starts + room - 1 - token)
            assert context[owner] == context[own].max() >= 0


@pytest.fixture(scope="module")
def texts():
    rng = random.Random(0)
    return [sentence(rng), "", "Unsubscriptable,  naïve!", sentence(rng, 9) * 40, sentence(rng)]


def run_embed(model, source, out, **settings):
    embed.run(EmbedSettings(init=str(model), device="cpu", input=str(source), out=str(out), **settings))
    return np.load(out) if out.suffix == ".npy" else pq.read_table(out).to_pydict()


@torch.no_grad()
def test_each_unit_and_pooling_is_what_transformers_gives_and_in_order(small_model, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(embed, "_CHARACTERS_AT_A_TIME", 70)
    (source := tmp_path / "texts.txt").write_text("\r\n".join(texts), "utf-8-sig")
    write_csv(tmp_path / "texts.csv", [("id", "text"), *enumerate(texts)])
    tokenizer, peer = (
        transformers.AutoTokenizer.from_pretrained(small_model),
        transformers.BertModel.from_pretrained(small_model),
    )
    tokens = run_embed(small_model, source, tmp_path / "tokens.parquet", unit="token", layers=[0, -1])
    words = run_embed(small_model, source, tmp_path / "words.parquet", unit="word", layers=[1, 2], combine="sum")
    pooled = {
        how: run_embed(small_model, tmp_path / "texts.csv", tmp_path / f"{how}.npy", pooling=how)
        for how in ("mean", "cls", "pooler")
    }
    assert np.array_equal(
        run_embed(small_model, source, tmp_path / "t.npy", unit="token", layers=[0, 2]), tokens["vector"]
    )
    assert np.load(tmp_path / "t.rows.npy").tolist() == tokens["row"]

    def of_row(table, name, row):
        return [value for value, owner in zip(table[name], table["row"], strict=True) if owner == row]

    assert of_row(words, "word", 2) == ["Unsubscriptable", ",", "naïve", "!"]
    for row, text in enumerate(texts):
        inputs, vectors = tokenizer(text, return_tensors="pt"), np.array(of_row(tokens, "vector", row))
        assert of_row(tokens, "token", row) == inputs.tokens()
        np.testing.assert_allclose(pooled["mean"][row], vectors[:, 34:].mean(0), atol=1e-5)
        if len(vectors) > 97:  # the second window starts half a window on, and owns its middle
            window = torch.cat([inputs.input_ids[:, :1], inputs.input_ids[:, 48:143], inputs.input_ids[:, -1:]], 1)
            np.testing.assert_allclose(vectors[72:119, 34:], peer(window).last_hidden_state[0, 25:72], atol=1e-5)
            continue
        expected = peer(**inputs, output_hidden_states=True)
        first, second, last = (state[0] for state in expected.hidden_states)
        np.testing.assert_allclose(vectors, torch.cat([first, last], 1), atol=1e-5)
        np.testing.assert_allclose(
            [pooled["cls"][row], pooled["pooler"][row]], [last[0], expected.pooler_output[0]], atol=1e-5
        )
        for word, vector in enumerate(of_row(words, "vector", row)):
            np.testing.assert_allclose(vector, (second + last)[slice(*inputs.word_to_tokens(word))].mean(0), atol=1e-5)
    with pytest.raises(UserError, match="already exists"):
        run_embed(small_model, source, tmp_path / "mean.npy")


def test_the_python_interface_imports_no_training_library(small_model):
    script = f"from bertforge.tasks.api import Bert; Bert({str(small_model)!r}).embed(['a'])"
    script += "; import sys; print(*sys.modules)"
    assert not {"hydra", "apache_beam", "deepspeed", "transformers"} & set(
        execute([sys.executable, "-c", script]).stdout.split()
    )
    with pytest.raises(UserError, match=r"has no head for a task .* bertforge finetune"):
        Bert(small_model).predict(["a"])
