import json
import re
import shutil

from support.commands import bertforge, read_rows


def test_inspect_shows_what_pyarrow_sees_in_words_and_decodes_rows(two_lengths):
    printed = bertforge("inspect", f"data={two_lengths}", "rows=2").stdout
    statistics = re.sub(r"(?m)^Row .*\n.*\n.*", "", printed)
    assert not re.search(r"[{}']|True|None", statistics) and statistics.count("\nCorpus\n") == 1
    assert printed.count("\nRow ") == 4 and printed.count("  [CLS] ") == 4
    for length in ("32", "96"):
        train, validation = (read_rows(two_lengths / length, split) for split in ("train", "validation"))
        assert re.search(rf"rows +{len(train):,} +{len(validation):,}\n", printed)
        not_next = train["next_sentence_label"].to_pylist().count(1) / len(train)
        assert re.search(rf"pairs whose B is not next +{not_next:.1%} ", printed)


def test_inspect_reads_well_with_weighted_sources_no_pairs_and_no_validation(vocab, save, tmp_path):
    law = save("".join(json.dumps({"text": f"Rule {n} binds the class."}) + "\n" for n in range(9)) + "{\n", "a.jsonl")
    news = save("A name was bound today.\n\nIt is an object.\n", "b.txt")
    sources = [
        f"sources.law.input={law}",
        "sources.law.weight=3",
        f"sources.news.input={news}",
        "sources.news.weight=1",
    ]
    job = [*sources, f"tokenizer={vocab}", "pairs=none", "validation_share=0", "skip_bad=true", "workers=1"]
    bertforge("preprocess", *job, f"out={tmp_path}/shards")
    printed = bertforge("inspect", f"data={tmp_path}/shards", "rows=0").stdout
    assert re.search(r"weights +law [\d.]+, news [\d.]+\n", printed) and "Source: news" in printed
    assert re.search(r"left out in reading +1 broken", printed) and re.search(
        r"tokens to predict +[\d.]+% +-\n", printed
    )
    assert not re.search(r"[{}']|None|whose B", printed)


def test_shards_of_a_sample_are_warned_of(shards, tmp_path):
    data, manifest = shutil.copytree(shards, tmp_path / "data"), json.loads((shards / "manifest.json").read_text())
    manifest["corpus"]["sample"] = {"bytes": 5, "corpus_bytes": 200}
    (data / "manifest.json").write_text(json.dumps(manifest))
    warning = f"warning: {data} holds only 2.5% of its corpus"
    assert warning in bertforge("inspect", f"data={data}", "rows=0").stderr
    assert warning in bertforge("pretrain", f"data={data}", f"out={tmp_path}/run", "model=tiny", "dry_run=true").stdout
