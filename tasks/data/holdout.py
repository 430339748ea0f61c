"""Holding out a dev set where a task has none."""

from collections import defaultdict

import numpy as np

from bertforge.files.errors import UserError
from bertforge.tasks.data.examples import Dataset


def hold_out(data: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """(train, dev), the same for every seed: whole groups if the examples have any, else a share of each class."""
    strata: dict[object, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, example in enumerate(data.examples):
        is_class = example.group is None and isinstance(example.target, str | int)
        strata[str(example.target).casefold() if is_class else None][
            at if example.group is None else example.group
        ].append(at)
    rng, held = np.random.default_rng(0), []
    for groups in strata.values():
        members = list(groups.values())
        wanted, taken = share * sum(map(len, members)), 0
        for index in rng.permutation(len(members))[:-1]:  # one always stays
            if not taken or taken + len(members[index]) / 2 <= wanted:
                held += members[index]
                taken += len(members[index])
    if not held:
        raise UserError(f"{data.name} has too few examples or groups to hold some out. Name a file with dev=.")
    train = data.part(np.setdiff1d(np.arange(len(data)), held))
    train.skipped, train.left_out = data.skipped, data.left_out
    return train, data.part(sorted(held))


def also_in(train: Dataset, dev: Dataset) -> list[int]:
    """The numbers of the dev examples whose texts, but for spacing and letter case, are in training too."""

    def plain(texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(" ".join(text.casefold().split()) for text in texts)

    seen = {hash(plain(example.texts)) for example in train.examples}
    return [example.number for example in dev.examples if hash(plain(example.texts)) in seen]
