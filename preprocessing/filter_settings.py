"""The keys of the filters, which `vocab` and `preprocess` share. The thresholds are the published ones."""

from dataclasses import dataclass, field
from typing import Any

from bertforge.files.keys import key


def _share(default: float, help: str) -> Any:
    return key(default, help, least=0, most=1)


@dataclass
class GopherSettings:
    min_words: int | None = key(50, "fewest words in a document; null turns this or any other rule off", least=0)
    max_words: int | None = key(100_000, "most words in a document", least=1)
    min_word_length: float | None = key(3.0, "least mean length of its words", least=0)
    max_word_length: float | None = key(10.0, "greatest mean length of its words", least=1)
    max_hashes: float | None = key(0.1, "most # signs for each word", least=0)
    max_ellipses: float | None = key(0.1, "most ellipses for each word", least=0)
    max_bullet_lines: float | None = _share(0.9, "greatest share of lines that start with a bullet")
    max_ellipsis_lines: float | None = _share(0.3, "greatest share of lines that end in an ellipsis")
    min_letter_words: float | None = _share(0.8, "least share of words with a letter; punctuation counts as words")
    min_stop_words: int | None = key(2, "fewest different ones of gopher.stop_words", least=0)
    stop_words: list[str] = key(
        ["the", "be", "to", "of", "and", "that", "have", "with"], "words that all prose has, for each language judged"
    )
    max_repeated_paragraphs: float | None = _share(0.3, "greatest share of paragraphs that repeat an earlier one")
    max_repeated_paragraph_text: float | None = _share(0.2, "greatest share of the text in such paragraphs")
    max_repeated_lines: float | None = _share(0.3, "greatest share of lines that repeat an earlier one")
    max_repeated_line_text: float | None = _share(0.2, "greatest share of the text in such lines")
    max_top_2gram: float | None = _share(0.2, "greatest share of the text in the commonest 2 words in a row")
    max_top_3gram: float | None = _share(0.18, "greatest share of the text in the commonest 3 words in a row")
    max_top_4gram: float | None = _share(0.16, "greatest share of the text in the commonest 4 words in a row")
    max_repeated_5grams: float | None = _share(0.15, "greatest share of the text in repeats of 5 words in a row")
    max_repeated_6grams: float | None = _share(0.14, "greatest share of the text in repeats of 6 words in a row")
    max_repeated_7grams: float | None = _share(0.13, "greatest share of the text in repeats of 7 words in a row")
    max_repeated_8grams: float | None = _share(0.12, "greatest share of the text in repeats of 8 words in a row")
    max_repeated_9grams: float | None = _share(0.11, "greatest share of the text in repeats of 9 words in a row")
    max_repeated_10grams: float | None = _share(0.1, "greatest share of the text in repeats of 10 words in a row")


@dataclass
class C4Settings:
    max_word_length: int | None = key(1000, "remove lines with a longer word", least=1)
    citations: bool | None = key(True, "take [1], [edit] and [citation needed] out of the lines")
    end_punctuation: bool | None = key(True, "remove lines that do not end as a sentence does; FineWeb sets it false")
    min_line_words: int | None = key(3, "remove lines with fewer words", least=0)
    lorem_ipsum: bool | None = key(True, "drop documents that say lorem ipsum")
    javascript: bool | None = key(True, "remove lines that say javascript")
    curly_bracket: bool | None = key(True, "drop documents with a curly bracket")
    policy: bool | None = key(True, "remove lines about cookies, terms of use or a privacy policy")
    min_sentences: int | None = key(5, "fewest sentences in the lines that are left", least=0)


@dataclass
class FineWebSettings:
    min_punctuated_lines: float | None = _share(0.12, "least share of lines that end in a sentence's punctuation")
    max_short_lines: float | None = _share(0.67, "greatest share of short lines")
    short_line: int = key(30, "most characters in a line that counts as short", least=1)
    max_repeated_line_text: float | None = _share(0.01, "greatest share of the text in lines that repeat")
    max_line_breaks: float | None = key(0.3, "most line breaks for each word", least=0)


@dataclass(kw_only=True)
class FilterSettings:
    keep_languages: list[str] = key([], "keep only the documents in these languages, such as [en,de]")
    min_language_score: float | None = _share(
        0.65, "how probable the detector must find keep_languages; null takes its best guess"
    )
    filters: list[str] = key([], "rules that drop poor documents, in order: gopher, c4, fineweb, or FILE.py:FUNCTION")
    rule_languages: list[str] = key(["en"], "the languages that gopher, c4 and fineweb judge, or all; others pass")
    gopher: GopherSettings = field(default_factory=GopherSettings)
    c4: C4Settings = field(default_factory=C4Settings)
    fineweb: FineWebSettings = field(default_factory=FineWebSettings)
