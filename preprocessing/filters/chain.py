"""The filters that the keys ask for, in their order."""

from bertforge.preprocessing.filter_settings import FilterSettings
from bertforge.preprocessing.filters.base import Filter


def chosen_filters(settings: FilterSettings) -> list[Filter]:
    return []
