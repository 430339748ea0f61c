import json
import re
from xml.etree import ElementTree

import pytest

from bertforge.train.monitor.verdict import judge
from support.commands import bertforge, error_of


def rows_of(losses, **more):
    steady = {"unigram_loss": 7.0, "tokens_per_second": 100.0, "data_wait": 0.0, "lr": 1e-4, "grad_norm": 1.0} | more
    return [{"step": n, "tokens": 100 * n, "loss": x, "mlm_loss": x, **steady} for n, x in enumerate(losses, 1)]


@pytest.mark.parametrize(
    ("rows", "level", "text"),
    [
        (rows_of([9, 7, 5, 4, 4, 4]), "good", "Learning from context"),
        (rows_of([9, 7, 7, 7, 7]), "bad", "Not using context"),
        (rows_of([9, 7, 6.3, 6.3, 6.3]), "warning", "plateau"),
        (rows_of([9, 3, 3, 3, 7, 7, 7]), "bad", "Diverged"),
        (rows_of([9, 3, None]), "bad", "not finite"),
        (rows_of([9]), "warning", "Too early"),
        (rows_of([9, 4, 4, 4], data_wait=0.4), "warning", "40% of the time"),
        (rows_of([9, 4, 4, 4], skipped_steps=2), "warning", "2 steps were skipped"),
        ([*rows_of([9, 4, 4]), *({"step": n, "val_mlm_loss": 3 + n} for n in (1, 2))], "warning", "lower at step 1"),
        (rows_of([0.7] * 9, unigram_loss=None), "bad", "Not learning"),
    ],
)
def test_the_verdict_names_what_is_wrong(rows, level, text):
    assert judge(rows)[-1].level == level and text in judge(rows)[-1].text


def test_validation_losses_are_compared_within_a_phase():
    rows = [*rows_of([9, 4, 4, 4]), *({"step": n, "val_mlm_loss": x} for n, x in ((2, 3.0), (3, 4.0), (4, 3.9)))]
    assert "lower at step 2" in judge(rows)[-1].text and len(judge(rows, steps_before_phase_2=2)) == 1


def test_the_page_overlays_runs_stands_alone_and_keeps_names_as_text(tmp_path):
    events = [{"event": "start", "step": step, "seconds": 3, "lost_steps": step} for step in (0, 2)]
    for name, rows in (("<b>a&b", rows_of([9, 7, 5, 4], data_wait=0.25)), ("other", rows_of([9, 8])), ("empty", [])):
        (run := tmp_path / name).mkdir()
        for file, lines in (
            ("metrics.jsonl", rows),
            ("events.jsonl", events),
            ("run.json", [{"id": 1}]),
            ("config.yaml", []),
        ):
            (run / file).write_text("".join(json.dumps(line) + "\n" for line in lines))
    for _ in range(2):
        path = bertforge("report", "<b>a&b", "other", "empty", cwd=tmp_path).stdout.strip()
    page = (tmp_path / path).read_text()
    assert (
        "<b>" not in page and "&lt;b&gt;a&amp;b" in page and not re.search(r'<script|src=|href="[^#]|url\([^#]', page)
    )
    loss, *others = map(ElementTree.fromstring, re.findall("<svg.*?</svg>", page, re.DOTALL))
    curves = [
        path.get("d") for path in loss.findall(".//{*}g/{*}path") if re.search("#0b6bcb|#d9480f", path.get("style", ""))
    ]
    falling, unigram, *_ = ([float(y) for y in curve.split()[2::3]] for curve in curves)
    assert "Masked-LM loss" in "".join(loss.itertext()) and len(others) == 4 and len(curves) == 4
    assert len(falling) == 4 and falling == sorted(falling) and falling[1] == unigram[0], "y grows downwards"
    assert "<td>3.0 s (26%)</td><td>1.0 s (9%)</td>" in page and "<td>1.5 s (13%)</td><td>1</td>" in page

    (tmp_path / "mine.html").write_text("mine")
    assert "no earlier report" in error_of("report", "other", "out=mine.html", cwd=tmp_path)
    assert "is not a run" in error_of("report", tmp_path)
