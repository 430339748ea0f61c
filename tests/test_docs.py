"""The manual's commands and listings, run as they stand on small files of the same names."""

import json
import re
import runpy
import shlex
import shutil
import sys
from functools import cache

import pytest
import transformers

from benchmarks.gpu_packages import CODE_FOLDERS
from bertforge.cli.arguments import parse_arguments
from bertforge.cli.commands import COMMANDS
from bertforge.cli.config import compose_settings
from bertforge.cli.sweep import Sweep
from bertforge.files import keys
from bertforge.train.budget.waste import waste_warnings
from bertforge.train.commands import pretrain_plan
from support.commands import REPOSITORY, bertforge, execute, read_metrics, read_rows
from support.crawls import write_warc
from support.forking import Forked
from support.large_corpus import write_large_corpus
from support.pretend_clock import on_pretend_clock
from support.ranks import plan_of
from support.s3_server import s3_server
from support.task_files import write_csv, write_task_files

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]


def blocks(text):
    """(the file that the line before it names, language, code) of each listing."""
    return re.findall(r"(?:`([^`\n]+)`:\n\n)?```(\w*)\n(.*?)```", text, re.DOTALL)


def command_lines(code):
    return [words for line in code.replace("\\\n", "").splitlines() if (words := shlex.split(line, comments=True))]


def run_examples(text, folder, package=None, run=bertforge):
    """Returns what they printed. With a `package`, on that copy of Bertforge."""
    options, printed = {"cwd": folder, "WANDB_MODE": "disabled"}, ""
    python = (
        [sys.executable, REPOSITORY / "tests/support/from_copy.py", package.parent] if package else [sys.executable]
    )
    for name, language, code in blocks(text):
        if language == "python" and not name:
            (folder / "example.py").write_text(code)
            printed += execute([*python, "example.py"], start=Forked, **options).stdout
        for words in command_lines(code) if language == "sh" else []:
            if words[0] != "bertforge":
                line = " ".join(words).replace("python ", f"{sys.executable} ")
                printed += execute(["bash", "-c", line], **options).stdout
            elif package:
                printed += execute([*python, *words], start=Forked, **options).stdout
            else:
                printed += run(*words[1:], **options).stdout
    return printed


@pytest.fixture
def folder(small_model, tmp_path):
    write_task_files(tmp_path, count=24)
    shutil.copytree(small_model, tmp_path / "runs/base/model")
    (tmp_path / "texts.txt").write_text("The first text.\nThe second.\n")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "results"),
    [
        ("finetuning", ["runs/reviews/scores.json", "predictions.csv", "runs/glue/scores.json", "runs/ner/model"]),
        ("evaluating", ["scores/base/scores.json"]),
        ("embedding", ["vectors.npy", "words.parquet", "runs/cnn/scores.json"]),
    ],
)
def test_a_guides_examples_run(page, results, folder):
    run_examples((DOCS / f"guides/{page}.md").read_text(), folder)
    assert all((folder / name).exists() for name in results)


def test_the_quick_start_runs(tmp_path):
    (tmp_path / "demo").symlink_to(REPOSITORY / "demo")
    on_a_laptop = (DOCS / "quickstart.md").read_text().partition("## BERT-Large")[0]
    run_examples(on_a_laptop.replace("steps=800", "steps=4"), tmp_path)
    assert {"report.html", "model"} <= {path.name for path in (tmp_path / "runs/first/run").iterdir()}

    demo = re.search(r"(?s)run pretrain (.*?)\nrun ", (REPOSITORY / "demo/run.sh").read_text())[1]
    for code, ranks in ((on_a_laptop.partition("bertforge pretrain")[2].partition("```")[0], 1), (demo, 2)):
        (words,) = command_lines(code.replace("${DEMO_STEPS:-800}", "800"))
        plan = plan_of([*words, f"data={tmp_path}/runs/first/shards"])  # the demo's are made in the same way
        assert not waste_warnings(plan, ranks, on_gpu=False)


@pytest.mark.slow
def test_the_budget_guide_runs(folder, corpus):
    documents = corpus.read_text().splitlines(keepends=True)
    (folder / "domain.jsonl").write_text("".join(documents[:20]))
    (folder / "held-out.jsonl").write_text("".join(documents[20:22]))
    shutil.copy(folder / "texts.txt", folder / "general.txt")
    toy_sizes = {
        r"google-bert/bert-base-(un)?cased": "runs/base/model",
        r"seq_len=\[128,512\]": "seq_len=[16,64] dupe_factor=1 validation_share=0.1 workers=1",
        r"size=30522": "size=400 workers=1",
        r"model=base": "model=tiny model.hidden=16 model.intermediate=16",
        r"batch_size=(256|2048) phase2.batch_size=\d+": "batch_size=8 phase2.batch_size=2 peak_tflops=1",
        r"tokens=1e9": "tokens=5e3",
        r"gpu_hours=40": "gpu_hours=0.4",
        r"seeds=3": "seeds=2 steps=2 peak_tflops=1",
    }
    text = (DOCS / "guides/budget.md").read_text()
    for pattern, toy in toy_sizes.items():
        text, count = re.subn(pattern, toy, text)
        assert count, pattern
    printed = run_examples(text, folder, run=on_pretend_clock)
    assert "cost on 4 GPUs" in printed and "cost on 8 GPUs" in printed and printed.count("bits per byte") >= 6
    assert 0.35 < read_metrics(folder / "runs/afresh")[-1]["gpu_hours"] < 0.4
    assert all((folder / f"runs/{name}").exists() for name in ("domain/report.html", "after/scores.json"))


@pytest.mark.slow
def test_the_guide_to_configs_runs(corpus, vocab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(corpus, "corpus.jsonl")
    shutil.copytree(vocab, "vocab")
    here, _, on_slurm = (DOCS / "guides/configs.md").read_text().partition("### Sweeps on Slurm")
    for name, _, code in blocks(here):
        if name:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(code)
    run_examples(here, tmp_path)
    assert (tmp_path / "runs/tiny-lr0.002/model").is_dir()
    assert "optimizer.lr=0.003" in (tmp_path / "runs/sweep/optimizer.lr=0.001/report.html").read_text()
    ((_, name, *words),) = command_lines(blocks(on_slurm)[0][2])
    assert [job.settings.optimizer.lr for job in Sweep(name, parse_arguments(words)).jobs] == [1e-3, 2e-3]


@pytest.mark.slow
def test_the_guide_to_checkpoints_runs(two_lengths, tmp_path):
    toy = f"data={two_lengths}/32 out=runs/a model=tiny steps=3 batch_size=8 checkpoint.every=1 peak_tflops=1"
    text = (DOCS / "guides/checkpoints.md").read_text().replace("step-00004000", "step-00000002")
    run_examples(text.replace("data=data/shards/128 out=runs/a model=mini steps=6000", toy), tmp_path)
    assert all(
        (tmp_path / name / "config.json").exists() for name in ("runs/again/model", "runs/b/model", "models/best")
    )


@pytest.mark.slow
def test_the_guide_to_crawls_runs(corpus, vocab, tmp_path):
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()[:40]]
    (tmp_path / "glue/RTE").mkdir(parents=True)
    (tmp_path / "glue/RTE/dev.tsv").write_text(f"sentence\tlabel\n{' '.join(texts[0].split()[:30])}\t1\n")
    here = (DOCS / "guides/crawls.md").read_text().partition("## On several nodes")[0]
    with s3_server() as s3:
        crawls, work = s3.bucket(), s3.bucket()
        s3.upload(write_warc(tmp_path / "crawl.warc.gz", texts), f"{crawls}/2026-12/0.warc.gz")
        toys = {"s3://crawls": crawls, "s3://team": work, "answerdotai/ModernBERT-base": str(vocab)}
        toys |= {"seq_len: 1024": "seq_len: 32\nworkers: 1", "/scratch/": "scratch/", "pip install": "echo"}
        toys["model=modernbert_base tokens=1e10"] = "model=tiny steps=2 batch_size=4 peak_tflops=1"
        for real, toy in toys.items():
            assert real in here
            here = here.replace(real, toy)
        (tmp_path / "crawl.yaml").write_text(next(code for name, _, code in blocks(here) if name))
        printed = run_examples(here, tmp_path)
        assert "manifest.json" in s3.contents(f"{work}/shards")
    assert "keep_languages" in printed and read_metrics(tmp_path / "runs/web")[-1]["step"] == 2


@pytest.mark.slow
def test_the_guide_to_beam_runs(corpus, vocab, tmp_path):
    (tmp_path / "corpus.jsonl").write_text("".join(corpus.read_text().splitlines(keepends=True)[:20]))
    shutil.copytree(vocab, tmp_path / "vocab")
    run_examples((DOCS / "guides/beam.md").read_text(), tmp_path)
    assert all(len(read_rows(tmp_path / f"data/{name}")) for name in ("shards", "edited"))


@pytest.mark.slow
def test_the_guide_to_objectives_runs(folder, shards):
    shutil.copytree(shards, folder / "data/shards")
    text = (DOCS / "guides/objectives.md").read_text()
    printed = run_examples(text.replace("model=small", "model=tiny steps=2 batch_size=4 peak_tflops=1"), folder)
    assert "A [MASK] is evaluated." in printed and "relation_loss" in read_metrics(folder / "runs/student")[-1]


def bertforge_lines(page):
    """The arguments of each `bertforge` command on the page, also of those that a job script runs."""
    scripts = {
        "slurm/pretrain_large.sh": ["bertforge", "pretrain", "data=data/shards", "out=runs/large"],
        "slurm/finetune.sh": ["bertforge", "finetune"],
        "slurm/preprocess.sh": ["bertforge", "preprocess"],
    }
    shell = "".join(code for _, language, code in blocks(page.read_text()) if language == "sh")
    lines = [[part for word in words for part in scripts.get(word, [word])] for words in command_lines(shell)]
    return [words[words.index("bertforge") + 1 :] for words in lines if "bertforge" in words and "--help" not in words]


# The commands of these pages need the files that the page itself writes. Tests of their own run them.
WITH_FILES = ("extending", "configs", "checkpoints", "crawls")
WITH_COMMANDS = [page for page in PAGES if page.stem not in ("keys", *WITH_FILES) and bertforge_lines(page)]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.stem)
def test_every_command_in_the_manual_has_known_keys_and_legal_values(page):
    for name, *given in bertforge_lines(page):
        keys.check(compose_settings(name, parse_arguments(given, COMMANDS[name].positional)))


def test_no_example_for_a_real_corpus_is_warned_of_waste(tmp_path, monkeypatch):
    """On one GPU, unless it says how many."""
    monkeypatch.setattr(pretrain_plan, "open_shard_sets", cache(pretrain_plan.open_shard_sets))
    large, checked = write_large_corpus(tmp_path), 0
    teacher = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=4)
    transformers.BertModel(teacher).save_pretrained(shutil.copytree(large / "base", large / "teacher"))
    for page in WITH_COMMANDS:
        for name, *words in bertforge_lines(page):
            given = dict(word.split("=", 1) for word in words if "=" in word)
            # The quick start's first run has its own test, and results.md has only benchmarks.
            if name != "pretrain" or "runs/first" in given.get("data", "runs/first") or page.stem == "results":
                continue
            words.append(f"data={large}/shards{'/128' * given['data'].endswith('/128')}")
            words += [f"init={large}/base"] * ("init" in given)
            words += [f"teacher={large}/teacher"] * ("teacher" in given)
            assert not waste_warnings(plan_of(words), int(given.get("gpus", 1)), on_gpu=True), words
            checked += 1
    assert checked > 10


def test_the_reference_of_keys_is_current():
    assert (DOCS / "keys.md").read_text() == runpy.run_path(DOCS / "write_keys.py")["page"](), "run `make docs`"


def test_every_link_in_the_manual_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {name}#{anchor}"


def test_the_designs_tour_names_functions_that_exist():
    stops = re.findall(r"[`.](\w+)` in \[[^\]]*\]\(([^)]+\.py)\)", (DOCS / "design.md").read_text())
    assert len(stops) == 11
    for function, path in stops:
        assert f"def {function}(" in (DOCS / path).read_text(), f"{function} in {path}"


def apply_changes(path, listing):
    text = path.read_text()
    for hunk in listing.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != mark) for mark in "+-")
        assert text.count(before) == 1, f"{path.name} does not have this exactly once:\n{before}"
        text = text.replace(before, after)
    path.write_text(text)


def extend(title, folder):
    """Does what that section of extending.md says, on a copy of the package."""
    section = (DOCS / "extending.md").read_text().partition(f"## {title}\n")[2].partition("\n## ")[0]
    package = folder / "copy/bertforge"
    for name in CODE_FOLDERS:
        shutil.copytree(REPOSITORY / name, package / name)
    for name, language, code in blocks(section):
        path = (package if name.partition("/")[0] in CODE_FOLDERS else folder) / name
        if language == "diff":
            apply_changes(path, code)
        elif name:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)
    return run_examples(section, folder, package)


@pytest.mark.slow
class TestExtending:
    @pytest.fixture(autouse=True)
    def inputs(self, folder, shards, vocab):
        shutil.copytree(shards, folder / "data/shards")
        shutil.copytree(vocab, folder / "vocab")

    def test_a_recipe_and_a_model_size(self, folder):
        extend("A recipe or a model size", folder)
        assert json.loads((folder / "runs/brief/model/config.json").read_text())["num_hidden_layers"] == 3
        assert read_metrics(folder / "runs/brief")[-1]["step"] == 4

    def test_a_corpus_format(self, folder):
        sayings = [f"A class is object {n}.\nIt has a name.\n" for n in range(40)]
        (folder / "sayings.txt").write_text("%\n".join(sayings))
        extend("A corpus format", folder)
        splits = [split for split in ("train", "validation") if any((folder / "data/sayings").glob(f"{split}/*"))]
        documents = {one for split in splits for one in read_rows(folder / "data/sayings", split)["doc_a"].to_pylist()}
        assert len(documents) == 40

    def test_a_task(self, folder):
        write_csv(folder / "essays.csv", [("text", "label"), *((f"an essay of {n} words", n % 3) for n in range(60))])
        assert "kappa" in extend("A task", folder)
        assert next(iter(json.loads((folder / "runs/essays/scores.json").read_text())["baseline"])) == "kappa"

    def test_an_objective(self, folder):
        extend("An objective", folder)
        bertforge(
            "pretrain", "data=data/shards", "out=runs/plain", "model=tiny", "steps=4", "batch_size=16", cwd=folder
        )
        smoothed, plain = (read_metrics(folder / f"runs/{name}")[-1]["mlm_loss"] for name in ("smoothed", "plain"))
        assert 1e-4 < abs(smoothed - plain) < 0.1  # an untrained model is nearly uniform already

    def test_an_optimizer(self, folder):
        from safetensors.torch import load_file

        extend("An optimizer", folder)
        checkpoint = folder / "runs/lion/checkpoints/step-00000004"
        assert all(moment.any() for moment in load_file(checkpoint / "exp_avg.safetensors").values())
        assert not any(moment.any() for moment in load_file(checkpoint / "exp_avg_sq.safetensors").values())

    def test_a_model_family(self, folder):
        extend("A model family", folder)
        model, report = transformers.AutoModelForMaskedLM.from_pretrained(
            folder / "runs/french/model", output_loading_info=True
        )
        assert type(model) is transformers.CamembertForMaskedLM and not any(report.values())

    def test_a_kernel(self, folder):
        assert "agrees with its reference" in extend("A kernel", folder)
