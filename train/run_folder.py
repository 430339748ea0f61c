"""A run's `out`: whose it is, and its record of metrics."""

import dataclasses
import json
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from bertforge.files import keys, outputs
from bertforge.files.errors import UserError
from bertforge.files.text import read_json
from bertforge.train.checkpoint.checkpoints import list_checkpoints
from bertforge.train.plan import Plan
from bertforge.train.tuning.record import Tuning, read_tunings, write_tunings


def _read_rows(path: Path) -> list[dict[str, Any]]:
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError):  # the job died while it wrote this line
            rows.append(json.loads(line))
    return rows


def _append_row(path: Path, row: dict[str, Any]) -> None:
    try:
        with path.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


class RunFolder:
    def __init__(self, out: str) -> None:
        self.path = Path(out).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self._metrics = self.path / "metrics.jsonl"
        self._events = self.path / "events.jsonl"
        self._record = self.path / "run.json"
        self._tuning = self.path / "tuning.json"

    @property
    def is_finished(self) -> bool:
        return self.model.is_dir()

    def _stored_job(self) -> dict[str, Any] | None:
        """None if the run has nothing to lose, as after a start that ran out of memory: then any job may take over."""
        if not self._record.is_file():
            outputs.require_only(self.path)
            return None
        has_metrics = self._metrics.is_file() and self._metrics.stat().st_size
        return (
            read_json(self._record) if has_metrics or self.is_finished or list_checkpoints(self.checkpoints) else None
        )

    def check(self, plan: Plan) -> None:
        stored = self._stored_job()
        if stored and (difference := keys.differences(stored.get("job", {}), plan.identity())):
            raise UserError(
                f"out={self.path} holds a different run: {difference}. Keep those values, or "
                + ("choose another out." if plan.config.head.outputs else "branch with resume_from= and another out.")
            )

    def start(self, plan: Plan, step: int) -> str:
        """Readies the folder to go on after `step`, and returns the run's id."""
        run_id = (self._stored_job() or {}).get("id") or secrets.token_hex(4)
        outputs.write_json(self._record, {"id": run_id, "job": plan.identity()})
        outputs.write_text(
            self.path / "config.yaml", yaml.safe_dump(dataclasses.asdict(plan.settings), sort_keys=False)
        )
        # Steps after the checkpoint will be taken again, and with none, so will the validation at step 0.
        kept = (row for row in self.read_metrics() if step > 0 and row["step"] <= step)
        outputs.write_text(self._metrics, "".join(f"{json.dumps(row)}\n" for row in kept))
        return run_id

    def read_record(self) -> tuple[str, dict[str, Any]]:
        """(the run's id, its config)"""
        if not self._record.is_file():
            raise UserError(f"{self.path} is not a run: it has no run.json. Name the out of `pretrain` or `finetune`.")
        return read_json(self._record)["id"], yaml.safe_load((self.path / "config.yaml").read_bytes())

    def read_tunings(self) -> list[Tuning]:
        return read_tunings(self._tuning)

    def keep_tunings(self, tunings: list[Tuning]) -> None:
        """Beside those for other conditions, as a requeued job may come back to an earlier kind of card."""
        stored = self.read_tunings()
        if new := [one for one in tunings if one not in stored]:
            replaced = [one.conditions for one in new]
            write_tunings(self._tuning, [one for one in stored if one.conditions not in replaced] + new)

    def read_metrics(self) -> list[dict[str, Any]]:
        return _read_rows(self._metrics)

    def append_metrics(self, row: dict[str, Any]) -> None:
        _append_row(self._metrics, row)

    def read_events(self) -> list[dict[str, Any]]:
        return _read_rows(self._events)

    def append_event(self, row: dict[str, Any]) -> None:
        _append_row(self._events, row)
