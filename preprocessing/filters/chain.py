"""The filters that the keys ask for, in their order."""

import difflib
from collections import Counter

from bertforge.files import keys
from bertforge.files.errors import UserError
from bertforge.preprocessing.filter_settings import FilterSettings
from bertforge.preprocessing.filters.base import Filter
from bertforge.preprocessing.filters.detector import detector
from bertforge.preprocessing.filters.languages import KeepLanguages, code_of, is_among
from bertforge.preprocessing.filters.own import OwnFilter
from bertforge.preprocessing.filters.rules.filter import ALL, RULES, RuleFilter


def _check_used(settings: FilterSettings) -> None:
    """A threshold without its filter would leave the user believing that the corpus was filtered."""
    needs = {name: (name in settings.filters, f"Add {name} to filters") for name in RULES}
    needs["rule_languages"] = any(name in RULES for name in settings.filters), f"Set filters=[{','.join(RULES)}]"
    needs["min_language_score"] = bool(settings.keep_languages), "Set keep_languages"
    given = {name: value for name, _, value in keys.walk(settings)}
    for name, _, default in keys.walk(FilterSettings()):
        is_used, remedy = needs.get(name.partition(".")[0], (True, ""))
        if given[name] != default and not is_used:
            raise UserError(f"{name} is set, but its filter is not asked for. {remedy}, or leave the key out.")


def _check_gopher(settings: FilterSettings) -> None:
    """For thresholds that no document can meet."""
    gopher = settings.gopher
    for name in ("words", "word_length"):
        least, most = getattr(gopher, f"min_{name}"), getattr(gopher, f"max_{name}")
        if least is not None and most is not None and least > most:
            raise UserError(f"gopher.min_{name}={least} is above gopher.max_{name}={most}. Change one of them.")
    if (gopher.min_stop_words or 0) > len(set(gopher.stop_words)):
        raise UserError(f"gopher.stop_words has fewer than gopher.min_stop_words={gopher.min_stop_words}. Add some.")


def _stated_languages(settings: FilterSettings) -> dict[str, str]:
    """By the key that states it."""
    given = {name: value for name, _, value in keys.walk(settings) if name.rpartition(".")[2] == "language"}
    return {name: code_of(value) for name, value in given.items() if value not in (None, "auto")}


def _codes(settings: FilterSettings, key: str) -> tuple[str, ...]:
    codes = sorted({code_of(given) for given in getattr(settings, key)})
    for code in set(codes) - {"en", *_stated_languages(settings).values(), *[ALL] * (key == "rule_languages")}:
        if code not in detector().languages:
            raise UserError(f"{key}: {code} is not known. Choose from {', '.join(sorted(detector().languages))}.")
    return tuple(codes)


def _language_filter(settings: FilterSettings) -> Filter:
    kept = _codes(settings, "keep_languages")
    for key, code in _stated_languages(settings).items():
        if not is_among(code, kept):
            raise UserError(f"{key}={code}, but keep_languages drops that language. Add it there, or set {key}=auto.")
    return KeepLanguages(kept, settings.min_language_score)


def _named_filter(name: str, settings: FilterSettings) -> Filter:
    if name in RULES:
        return RuleFilter(name, getattr(settings, name), _codes(settings, "rule_languages"))
    place, _, function = name.rpartition(":")
    if place and function.isidentifier():
        return OwnFilter.named(name)
    hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name.lower(), RULES, 1))
    raise UserError(f"filters: {name} is not known.{hint} Choose from {', '.join(RULES)}, or write FILE.py:FUNCTION.")


def chosen_filters(settings: FilterSettings) -> list[Filter]:
    """Languages come first."""
    chosen = [_language_filter(settings)] if settings.keep_languages else []
    chosen += [_named_filter(name, settings) for name in settings.filters]
    _check_used(settings)
    _check_gopher(settings)
    for name, count in Counter(one.name for one in chosen).items():
        if count > 1:
            raise UserError(f"filters has {name} twice. Take one out, or rename its function.")
    return chosen
