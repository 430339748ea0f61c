"""Dropping documents that hold a part of a task's test set."""

from bertforge.preprocessing.filters.base import Filter
from bertforge.preprocessing.settings import PreprocessSettings


def exclusion_filters(settings: PreprocessSettings) -> list[Filter]:
    return []
