"""`bertforge evaluate`: a fine-tuned model's scores on a labelled file."""

import dataclasses
from pathlib import Path

from bertforge.files import outputs
from bertforge.files.errors import UserError
from bertforge.tasks.data.examples import Scores
from bertforge.tasks.kinds import catalogue
from bertforge.tasks.kinds.glue import GLUE
from bertforge.tasks.scoring import Predictor, score_table
from bertforge.tasks.settings import EvaluateSettings
from bertforge.tasks.trained import TrainedModel

SCORES = "scores.json"


def _evaluate(settings: EvaluateSettings) -> Scores:
    data = catalogue.existing("dev", settings.dev) if settings.dev else catalogue.existing("data", settings.data)
    predictor = Predictor(TrainedModel.open(settings.init), settings, settings)
    path = catalogue.split_file(data, predictor.task.name, ("dev", "test"))
    scores = predictor.evaluate(predictor.task.read(path, labelled=True))
    if data.is_dir() and (other := catalogue.find_split(path.parent, "dev", mismatched=True)):
        scores["mismatched"] = predictor.evaluate(predictor.task.read(other, labelled=True))
    return scores


def _evaluate_glue(settings: EvaluateSettings) -> dict[str, Scores]:
    data, run = catalogue.existing("data", settings.data), Path(settings.init).expanduser()
    if not (names := [name for name in GLUE if catalogue.glue_folder(data, name) and (run / name).is_dir()]):
        raise UserError(
            f"init={settings.init} has no model for a task in data={data}. Name the out of `finetune task=glue`."
        )
    return {name: _evaluate(dataclasses.replace(settings, task=name, init=str(run / name))) for name in names}


def run(settings: EvaluateSettings) -> None:
    target = outputs.unused_file(settings.out, SCORES) if settings.out else None
    scores = _evaluate_glue(settings) if settings.task == "glue" else _evaluate(settings)
    print(score_table(scores if settings.task == "glue" else {scores["task"]: scores}))  # type: ignore[dict-item]
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
        outputs.write_json(target, scores)
