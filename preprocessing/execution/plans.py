"""What a stage is to do."""

from collections.abc import Callable, Container, Generator, Iterable
from dataclasses import dataclass
from typing import Any

from bertforge.preprocessing.corpus.work_items import Key, Task, WorkPlanner


@dataclass(frozen=True)
class Plan:
    """`work(item)` for every task. The plan must be the same when a job resumes."""

    work: Callable[[Any], Any]
    tasks: list[Task]
    reading: WorkPlanner | None = None  # whose large files give more tasks, as they are cut

    @classmethod
    def of_items(cls, work: Callable[[Any], Any], items: Iterable[tuple[int, Any]]) -> "Plan":
        """From (size, item)."""
        return cls(work, [Task((index,), size, item) for index, (size, item) in enumerate(items)])

    @classmethod
    def of_corpus(cls, work: Callable[[Any], Any], reading: WorkPlanner) -> "Plan":
        return cls(work, reading.small, reading)

    @property
    def size(self) -> int:
        large = self.reading.large if self.reading else []
        return sum(task.size for task in self.tasks) + sum(file.size for file in large)

    def waves(self, done: Container[Key]) -> Generator[list[Task], None, None]:
        if self.reading:
            yield from self.reading.waves(done)
        else:
            yield [task for task in self.tasks if task.key not in done]


NOTHING_TO_DO = Plan(str, [])
