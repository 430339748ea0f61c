"""The metrics as TensorBoard's event files, one for each start of the run."""

from pathlib import Path

from bertforge.train.monitor.metrics import Row


class EventFiles:
    def __init__(self, folder: Path, earlier_rows: list[Row]) -> None:
        from torch.utils.tensorboard import SummaryWriter  # it takes a second, and brings TensorFlow if there is one

        has_earlier_rows = bool(earlier_rows) and any(folder.glob("events.out.tfevents.*"))
        # Readers forget what older files say from this step on: those steps were lost, and will be taken again.
        first_step = earlier_rows[-1]["step"] + 1 if has_earlier_rows else 0
        self._writer = SummaryWriter(str(folder), purge_step=first_step)
        for row in [] if has_earlier_rows else earlier_rows:
            self._add(row)

    def _add(self, row: Row) -> None:
        for name, value in row.items():
            if name != "step" and value is not None:
                tag = name.replace("_", "/", 1) if name.startswith(("val_", "probe_")) else f"train/{name}"
                self._writer.add_scalar(tag, value, row["step"])

    def log(self, row: Row) -> None:
        self._add(row)
        self._writer.flush()  # or a kill could lose rows from before the last checkpoint

    def close(self) -> None:
        self._writer.close()
