"""The W&B run. It gets the config and the metrics, and never the console, the code or any text.

All calls to W&B happen in a thread of their own, so that neither an error nor a hang there can reach training.
"""

import dataclasses
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from bertforge.train.monitor.metrics import Row
from bertforge.train.settings import WandbSettings

log = logging.getLogger(__name__)

# For the last uploads. A run that is cut short has less than Slurm's usual 30 s between TERM and KILL.
_PATIENCE_SECONDS, _HURRIED_SECONDS = 120, 20
_VARIABLES = {"project": "WANDB_PROJECT", "entity": "WANDB_ENTITY", "name": "WANDB_NAME", "id": "WANDB_RUN_ID"}


def wandb_mode(settings: WandbSettings) -> str:
    mode = os.environ.get("WANDB_MODE", "online") if settings.mode == "auto" else settings.mode
    return {"dryrun": "offline", "run": "online"}.get(mode, mode)


def with_variables(settings: WandbSettings) -> WandbSettings:
    """W&B's own variables fill in the keys that have no value."""
    filled: dict[str, Any] = {}
    for name, variable in _VARIABLES.items():
        filled[name] = getattr(settings, name) or os.environ.get(variable) or None
    return dataclasses.replace(settings, **filled)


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


def start_run(settings: WandbSettings, out: Path, run_id: str, config: Row, online: bool, patient: bool = False) -> Any:
    wandb, settings = import_wandb(), with_variables(settings)
    private = {"console": "off", "save_code": False, "disable_code": True, "disable_git": True, "x_disable_meta": True}
    limits = {} if patient else {"init_timeout": 60, "finish_timeout": _PATIENCE_SECONDS}
    run = wandb.init(
        project=settings.project or "bertforge",
        entity=settings.entity,
        name=settings.name or out.resolve().name,
        id=run_id,
        resume="allow" if online else None,
        mode="online" if online else "offline",
        dir=out,
        config=config,
        allow_val_change=True,  # a resume may have other harmless settings
        settings=wandb.Settings.model_validate({"silent": True, **private, **limits}),
    )
    run.define_metric("*", step_metric="step")
    return run


def send_new_rows(run: Any, rows: Iterable[Row]) -> int:
    """Sends those that the run lacks, and counts them.

    W&B's own step must rise. Ours is folded into it, so a row that a resume repeats is sent only once.
    """
    sent, first_new = 0, run.step
    for row in rows:
        if (position := 2 * row["step"] + ("loss" not in row)) >= first_new:
            run.log({name: value for name, value in row.items() if value is not None}, step=position, commit=True)
            sent += 1
    return sent


class BackgroundRun:
    def __init__(self, settings: WandbSettings, out: Path, run_id: str, config: Row, earlier_rows: list[Row]) -> None:
        self._out, self._exit_code = out, 0
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(settings, run_id, config, earlier_rows), daemon=True)
        self._thread.start()

    def _open(self, settings: WandbSettings, run_id: str, config: Row, earlier_rows: list[Row]) -> Any:
        reason = "as asked"
        if wandb_mode(settings) != "offline":
            reason = "there is no API key"
            try:
                if has_credentials():
                    run = start_run(settings, self._out, run_id, config, online=True)
                    log.info("W&B: %s", run.url)
                    send_new_rows(run, earlier_rows)  # from any stretch that was offline
                    return run
            except Exception as error:
                reason = f"it could not go online: {error}"
        log.info("W&B logs offline (%s). To upload the run: bertforge sync %s", reason, self._out)
        return start_run(settings, self._out, run_id, config, online=False)

    def _work(self, settings: WandbSettings, run_id: str, config: Row, earlier_rows: list[Row]) -> None:
        try:
            run = self._open(settings, run_id, config, earlier_rows)
            send_new_rows(run, iter(self._rows.get, None))
            run.finish(exit_code=self._exit_code)
        except Exception as error:
            log.warning("W&B failed (%r), and training goes on. To upload the run: bertforge sync %s", error, self._out)
        with suppress(Exception):  # or W&B would try it at exit, with a traceback
            sys.modules["wandb"].teardown()

    def log(self, row: Row) -> None:
        self._rows.put(row)

    def finish(self, failed: bool, hurried: bool) -> None:
        self._exit_code = int(failed)
        self._rows.put(None)
        self._thread.join(_HURRIED_SECONDS if hurried else _PATIENCE_SECONDS)
        if self._thread.is_alive():
            for child in psutil.Process().children():
                if "wandb" in child.name():
                    child.kill()  # or it would hold up the exit, and with it the GPUs
            self._thread.join(2)
            log.warning("W&B has not finished. To upload the rest: bertforge sync %s", self._out)
