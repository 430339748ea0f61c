"""Opening the W&B run. It gets the config and the metrics, and never the console, the code or any text."""

import logging
import os
from pathlib import Path
from typing import Any

from bertforge.train.settings import WandbSettings

log = logging.getLogger(__name__)


def _has_credentials(wandb: Any) -> bool:
    """Looked up here because W&B's own login prompts for a key, or raises where there is no terminal."""
    from requests.utils import get_netrc_auth

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    return bool(settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url))


def open_wandb(settings: WandbSettings, out: Path, run_id: str, config: dict[str, Any]) -> Any:
    """The run, or None if W&B is turned off."""
    mode = os.environ.get("WANDB_MODE", "online") if settings.mode == "auto" else settings.mode
    if mode == "disabled":
        return None
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    def start(online: bool) -> Any:
        return wandb.init(
            project=settings.project or os.environ.get("WANDB_PROJECT", "bertforge"),
            entity=settings.entity,
            name=settings.name or out.resolve().name,
            id=run_id,
            resume="allow" if online else None,
            mode="online" if online else "offline",
            dir=out,
            config=config,
            settings=wandb.Settings(
                console="off", silent=True, save_code=False, disable_code=True, disable_git=True, x_disable_meta=True
            ),
        )

    run, reason = None, "as asked"
    if mode not in ("offline", "dryrun"):
        try:
            run, reason = (start(online=True), "") if _has_credentials(wandb) else (None, "there is no API key")
        except wandb.Error as error:
            reason = f"it could not go online: {error}"
    if run:
        log.info("W&B: %s", run.url)
    else:
        run = start(online=False)
        log.info("W&B logs offline (%s). To upload later: wandb sync %s", reason, Path(run.dir).parent)
    # W&B drops a row whose own step is lower than the last one's, as after a resume, so the charts use our step.
    run.define_metric("*", step_metric="step")
    return run
