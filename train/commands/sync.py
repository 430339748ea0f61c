"""`bertforge sync`: a run to W&B, whole, from metrics.jsonl. W&B's own offline files hold one stretch of it each."""

import logging

from bertforge.files.errors import UserError
from bertforge.train.monitor.wandb_run import has_credentials, import_wandb, send_new_rows, start_run, with_variables
from bertforge.train.run_folder import RunFolder
from bertforge.train.settings import SyncSettings, WandbSettings

log = logging.getLogger(__name__)


def run(settings: SyncSettings) -> None:
    folder, given = RunFolder(settings.run), settings.wandb
    if given.mode == "disabled":
        raise UserError("wandb.mode=disabled leaves sync nothing to do. Leave it out, or choose offline.")
    stored_id, config = folder.read_record()
    run_id = with_variables(given).id or stored_id
    place = {name: getattr(given, name) or config["wandb"][name] for name in ("project", "entity", "name")}
    # Whatever WANDB_MODE says: offline is how compute nodes are set up, and would make this command pointless.
    online = given.mode != "offline"
    wandb = import_wandb()
    try:
        if online and not has_credentials():
            raise UserError("there is no W&B API key. Run `wandb login`, or set WANDB_API_KEY.")
        uploading = start_run(WandbSettings(**place), folder.path, run_id, config, online, patient=True)
        sent = send_new_rows(uploading, folder.metrics.read())
        where = uploading.url if online else uploading.settings.sync_dir
        uploading.finish()
    except (wandb.Error, ValueError) as error:  # the second is for a WANDB_ variable that makes no sense
        raise UserError(
            f"W&B could not take the run {run_id} ({' '.join(str(error).split())}). Check the key and the network. "
            "If the run was deleted in W&B, give it a new id with wandb.id=..."
        ) from None
    if run_id != stored_id:
        folder.change_id(run_id)
    log.info("sent %d new rows to %s", sent, where)
