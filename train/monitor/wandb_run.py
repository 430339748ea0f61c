"""The W&B run. It gets the config, the metrics and on request the model, and never the console, the code or any text.

In training, all calls to W&B happen in a thread of their own, so that neither an error nor a hang there can reach it.
"""

import logging
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import reduce
from pathlib import Path
from typing import Any

import psutil

from bertforge.train.distributed import signals
from bertforge.train.monitor import wandb_settings
from bertforge.train.monitor.metrics import Row
from bertforge.train.monitor.wandb_settings import with_variables
from bertforge.train.settings import WandbSettings

log = logging.getLogger(__name__)

# For the last uploads. A run that is cut short has less than Slurm's usual 30 s between TERM and KILL.
_PATIENCE_SECONDS, _HURRIED_SECONDS = 120, 20
_SLOWEST_BYTES_A_SECOND = 2e6
_LONGEST_SECONDS = 1200  # the other ranks may be waiting to train the next seed, and give up after 30 minutes


def import_wandb() -> Any:
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    return wandb


def has_credentials() -> bool:
    """Looked up here because W&B's own login prompts for a key, or raises where there is no terminal."""
    settings = import_wandb().Settings()
    from wandb.sdk.lib.wbauth import read_netrc_auth

    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return bool(settings.api_key or settings.identity_token_file or read_netrc_auth(host=settings.base_url))


def start_run(settings: WandbSettings, out: Path, config: Row, online: bool, **options: Any) -> Any:
    """To be called under `variables_hidden`. The `options` are settings of W&B's own."""
    wandb = import_wandb()
    private = {"console": "off", "save_code": False, "disable_code": True, "disable_git": True, "x_disable_meta": True}
    run = wandb.init(
        project=settings.project or "bertforge",
        entity=settings.entity,
        name=settings.name or out.resolve().name,
        id=settings.id,
        group=settings.group,
        job_type=settings.job_type or ("finetune" if "task" in config else "pretrain"),
        tags=settings.tags or None,  # an empty list would remove those that were added on W&B's site
        notes=settings.notes,
        resume="allow" if online else None,
        mode="online" if online else "offline",
        dir=os.environ.get("WANDB_DIR") or out,
        config=wandb_settings.with_swept_values(config, out),
        allow_val_change=True,  # a resume may have other harmless settings
        settings=wandb.Settings.model_validate({"silent": True, **private, **options}),
    )
    run.define_metric("*", step_metric="step")
    return run


def _next_position(run: Any) -> int:
    """W&B's own step. Until something is logged, a resumed run gives that as 0, and only its summary knows."""
    return max(run.step, run.summary.get("_step", -1) + 1 if run.resumed else 0)


def _position_after(last: int, row: Row) -> int:
    """W&B's own step must rise. Ours is folded into it, so a row that a resume repeats is sent only once.

    A step has room for two rows. A third, such as a probe's after a validation, moves the next ones up.
    """
    return max(2 * row["step"] + ("loss" not in row), last + 1)


def send_new_rows(run: Any, rows: Iterable[Row], earlier_rows: Sequence[Row] = ()) -> int:
    """Sends those that the run lacks, and counts them. They follow the `earlier_rows`, which are not sent."""
    sent, first_new, position = 0, _next_position(run), reduce(_position_after, earlier_rows, -1)
    for row in rows:
        if (position := _position_after(position, row)) >= first_new:
            run.log({name: value for name, value in row.items() if value is not None}, step=position, commit=True)
            sent += 1
    return sent


def _files_of(model: Path) -> list[Path]:
    return sorted(path for path in model.rglob("*") if path.is_file())


def send_model(run: Any, model: Path) -> None:
    """Online, this returns once W&B has the artifact, and raises if it will not."""
    artifact = import_wandb().Artifact(re.sub(r"[^\w.-]", "-", f"model-{run.id}", flags=re.ASCII)[:128], "model")
    for path in _files_of(model):
        # By default W&B makes two copies in the home folder, whose quota is small on most clusters.
        artifact.add_file(str(path.resolve()), path.relative_to(model).as_posix(), skip_cache=True, policy="immutable")
    run.log_artifact(artifact)
    if not run.offline:
        artifact.wait()
        log.info("W&B has the model as %s", artifact.name)


def patience_for(model: Path | None) -> float:
    """How many seconds the GPUs may be held for the last uploads."""
    size = sum(path.stat().st_size for path in _files_of(model)) if model else 0
    seconds = _PATIENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND
    with suppress(ValueError):
        seconds = float(os.environ.get("WANDB_FINISH_TIMEOUT", seconds)) or _LONGEST_SECONDS  # to W&B, 0 is no limit
    return min(seconds, _LONGEST_SECONDS)


class BackgroundRun:
    def __init__(self, settings: WandbSettings, out: Path, run_id: str, config: Row, earlier_rows: list[Row]) -> None:
        wandb_settings.warn_of_unused(settings)
        wandb_settings.store_swept_values(out)
        self._settings, self._out, self._config = with_variables(settings), out, config
        self._settings.id = run_id
        self._options = {"sweep_id": wandb_settings.sweep_id()}
        self._exit_code, self._is_abandoned = 0, False
        self._model: Path | None = None
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._is_offline = wandb_settings.wandb_mode(settings) == "offline"
        self._environment = ExitStack()
        self._environment.enter_context(wandb_settings.variables_hidden())
        self._thread = threading.Thread(target=self._work, args=(earlier_rows,), daemon=True)
        self._thread.start()

    def _open_online(self, earlier_rows: list[Row]) -> Any:
        limit = {} if "WANDB_INIT_TIMEOUT" in os.environ else {"init_timeout": 60}
        run = start_run(self._settings, self._out, self._config, online=True, **self._options, **limit)
        log.info("W&B: %s", run.url)
        if not earlier_rows and (position := _next_position(run)):
            log.warning(
                "W&B already has the run %s up to step %d, and takes only later rows. If that was another run, "
                "give this one a wandb.id of its own.",
                *(run.id, (position - 1) // 2),
            )
        send_new_rows(run, earlier_rows)  # from any stretch that was offline
        return run

    def _open(self, earlier_rows: list[Row]) -> Any:
        reason = "as asked"
        if not self._is_offline:
            reason = "there is no API key"
            try:
                if has_credentials():
                    return self._open_online(earlier_rows)
            except Exception as error:
                reason = f"it could not go online: {error}"
        self._is_offline = True
        log.info("W&B logs offline (%s). To upload the run: bertforge sync %s", reason, self._out)
        return start_run(self._settings, self._out, self._config, online=False, **self._options)

    def _warn(self, trouble: str) -> None:
        if not self._is_abandoned:  # or the trouble is only that W&B's process has been ended
            log.warning("%s. To upload the rest: bertforge sync %s", trouble, self._out)

    def _send_model(self, run: Any, model: Path) -> None:
        try:
            send_model(run, model)
        except Exception as error:  # the run is still to be closed as finished
            self._warn(f"W&B did not take the model ({error})")

    def _work(self, earlier_rows: list[Row]) -> None:
        try:
            run = self._open(earlier_rows)
            send_new_rows(run, iter(self._rows.get, None), earlier_rows)
            if self._model:
                self._send_model(run, self._model)
            run.finish(exit_code=self._exit_code)
        except Exception as error:
            self._warn(f"W&B failed ({error!r}), which does not stop training")
        with suppress(Exception):  # or W&B would try it at exit, with a traceback
            sys.modules["wandb"].teardown()

    def log(self, row: Row) -> None:
        self._rows.put(row)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._thread.is_alive() and time.monotonic() < deadline:
            if signals.received:
                deadline = min(deadline, time.monotonic() + _HURRIED_SECONDS)
            self._thread.join(0.2)

    def finish(self, failed: bool, model: Path | None) -> None:
        """`model` is the exported folder, if the run has reached its end."""
        self._exit_code, self._model = int(failed), model if self._settings.log_model else None
        seconds = patience_for(self._model) if model else _HURRIED_SECONDS
        if self._model and not self._is_offline:
            log.info("uploading the model to W&B, for at most %.0f s", seconds)
        self._rows.put(None)
        self._wait(seconds)
        if self._thread.is_alive():
            self._warn("W&B has not finished")
            self._is_abandoned = True
            for child in psutil.Process().children():
                if "wandb" in child.name():
                    child.kill()  # or it would hold up the exit, and with it the GPUs
            self._thread.join(2)
        self._environment.close()
