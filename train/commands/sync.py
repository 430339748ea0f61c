"""`bertforge sync`: a run to W&B, whole, from metrics.jsonl. W&B's own offline files hold one stretch of it each."""

import logging

from bertforge.files.errors import UserError
from bertforge.train.monitor.wandb_run import has_credentials, send_new_rows, start_run, wandb_mode
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import SyncSettings, WandbSettings

log = logging.getLogger(__name__)


def run(settings: SyncSettings) -> None:
    import wandb

    folder = RunFolder(settings.run)
    run_id, config = folder.read_record()
    given, stored = settings.wandb, config["wandb"]
    target = WandbSettings(
        given.mode, *(getattr(given, name) or stored[name] for name in ("project", "entity", "name"))
    )
    # WANDB_MODE=offline is how compute nodes are set up, and would make this command pointless.
    online = given.mode == "auto" or wandb_mode(given) == "online"
    if online and not has_credentials():
        raise UserError("there is no W&B API key. Run `wandb login`, or set WANDB_API_KEY.")
    try:
        uploading = start_run(target, folder.path, run_id, config, online, patient=True)
        sent = send_new_rows(uploading, folder.metrics.read())
        where = uploading.url if online else uploading.settings.sync_dir
        uploading.finish()
    except wandb.Error as error:
        raise UserError(
            f"W&B could not take the run ({error}). Check the key and the network, and try again."
        ) from None
    log.info("sent %d new rows to %s", sent, where)
