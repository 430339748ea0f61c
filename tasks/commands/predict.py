"""`bertforge predict`: a row of predictions for each row of a file."""

import logging

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.files.tables.formats import WRITTEN_SUFFIXES, write_table
from bertforge.tasks.kinds import catalogue
from bertforge.tasks.scoring import Predictor
from bertforge.tasks.settings import PredictSettings
from bertforge.tasks.trained import TrainedModel

log = logging.getLogger(__name__)


def run(settings: PredictSettings) -> None:
    if settings.task == "glue":
        raise UserError("predict takes one task. Name it, such as task=rte, and its model, such as init=RUN/rte.")
    target = outputs.unused_file(settings.out, "predictions.csv", WRITTEN_SUFFIXES)
    given = catalogue.existing("data", settings.data)
    predictor = Predictor(TrainedModel.open(settings.init), settings, settings)
    task = predictor.task
    data = task.read(catalogue.split_file(given, task.name, ("test", "dev")), labelled=False)
    predictions, _ = predictor.predict(data)
    numbered = [
        (example.number, row)
        for example, prediction in zip(data.examples, predictions, strict=True)
        for row in task.written(example, prediction, predictor.head)
    ]
    # A broken row keeps its place, with no prediction, so that the rows still line up with the input's.
    rows = sorted([*numbered, *((number, {}) for number in data.skipped)], key=lambda entry: entry[0])
    target.parent.mkdir(parents=True, exist_ok=True)
    write_table(target, [{"index": index, **row} for index, (_, row) in enumerate(rows)])
    log.info(f"wrote {len(rows):,} rows to {target}")
