"""The keys of the filters, which `vocab` and `preprocess` share."""

from dataclasses import dataclass

from bertforge.files.keys import key


@dataclass(kw_only=True)
class FilterSettings:
    keep_languages: list[str] = key([], "keep only the documents in these languages, such as [en,de]")
    filters: list[str] = key([], "rules that drop poor documents, in order: gopher, c4, fineweb, or FILE.py:FUNCTION")
