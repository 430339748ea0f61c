"""The verdict on a run's probes: the scores of copies that were fine-tuned on a small task as it trained."""

from bertforge.train.monitor.history import History
from bertforge.train.monitor.verdict.findings import Finding, train_longer

_NOISE = 3.0  # points by which one seed's score on a small task may differ from another's


def on_probes(run: History) -> Finding | None:
    if not run.probes:
        return None
    latest = run.probes[-1]
    score, baseline = latest["probe_score"], latest["probe_baseline"]
    on_this_task = [row for row in run.probes if row["probe_baseline"] == baseline]  # a resume may change the task
    best = max(on_this_task, key=lambda row: row["probe_score"])
    stands = f"It scored {score:.2f} at step {latest['step']:,}, and the baseline is {baseline:.2f}."
    if score < best["probe_score"] - _NOISE:
        before = f"At step {best['step']:,} it scored {best['probe_score']:.2f}."
        advice = " That step's checkpoint can be exported." if best["step"] in run.checkpoints else ""
        return Finding("warning", f"The probe's score has fallen. {stands} {before}{advice}")
    if score <= baseline + _NOISE:
        how_much = "no" if score <= baseline else "hardly"
        advice = f"{train_longer(run)}, or probe with an easier task or more examples."
        return Finding("warning", f"The probe is {how_much} better than its baseline. {stands} {advice}")
    return Finding("good", f"The probe beats its baseline. {stands}")
