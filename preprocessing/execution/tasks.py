"""Running one task of a stage, in whichever process it has reached."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from bertforge.files.errors import UserError
from bertforge.preprocessing.corpus.work_items import Task
from bertforge.preprocessing.execution.journal import Journal
from bertforge.preprocessing.pickles import Stored

Work = Stored[Callable[[Any], Any]]  # in its stage's folder


@lru_cache(maxsize=1)
def _loaded(work: Work) -> Callable[[Any], Any]:
    """Once for all of a worker's tasks: a tokenizer as large as XLM-R's takes seconds to build."""
    return work.read()


def run_task(work: Work, task: Task) -> None:
    """Leaves the result in the stage's journal, or the error if the user can mend it."""
    journal = Journal(work.path.parent)
    try:
        # Tasks before a failed one still run, so that the fault reported is always the corpus's first.
        if (failed := journal.first_failure()) is None or task.key < failed:
            journal.add(task, _loaded(work)(task.item))
    except (UserError, OSError) as error:
        journal.add_failure(task, error)
