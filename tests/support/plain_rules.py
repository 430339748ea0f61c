"""Gopher's, C4's and FineWeb's measures as plain loops over one text, for the filters to be tested against."""

import re
from collections import Counter
from itertools import pairwise

from bertforge.preprocessing.filters.rules.words import Words

STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with"}
NOTICES = ["terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies"]


def split_words(text):
    """By the product's splitter, which has tests of its own."""
    visible = "".join(text.split())
    return [visible[start:stop] for start, stop in pairwise(Words([text]).offsets.tolist())]


def repeats(parts):
    return [part for index, part in enumerate(parts) if part in parts[:index]]


def filled_lines(text):
    return [line.strip() for line in text.split("\n") if line.strip()]


def top_characters(words, n):
    counts = Counter(" ".join(words[at : at + n]) for at in range(len(words) - n + 1))
    return sum(len(ngram) * count for ngram, count in counts.most_common(1) if count > 1)


def repeated_characters(words, n):
    seen, total, at = set(), 0, 0
    while at + n <= len(words):
        if (ngram := tuple(words[at : at + n])) in seen:
            total, at = total + len("".join(ngram)), at + n
        else:
            seen.add(ngram)
            at += 1
    return total


def gopher_measures(text):
    """By the key that bounds each."""
    words, lines, all_lines = split_words(text), filled_lines(text), text.split("\n")
    proper = [word for word in words if any(map(str.isalnum, word))]
    mean_length = len("".join(proper)) / max(len(proper), 1)
    measures = {
        "min_words": len(proper),
        "max_words": len(proper),
        "min_word_length": mean_length,
        "max_word_length": mean_length,
        "max_hashes": text.count("#") / len(words),
        "max_ellipses": len(re.findall(r"\.\.\.|…", text)) / len(words),
        "max_bullet_lines": sum(line[0] in "•-" for line in lines) / len(all_lines),
        "max_ellipsis_lines": sum(line[-3:] == "..." or line[-1] == "…" for line in lines) / len(all_lines),
        "min_letter_words": sum(any(map(str.isalpha, word)) for word in words) / len(words),
        "min_stop_words": len(STOP_WORDS & set(words)),
    }
    for unit, parts in (("paragraph", re.split("\n{2,}", text)), ("line", lines)):
        measures[f"max_repeated_{unit}s"] = len(repeats(parts)) / len(parts)
        measures[f"max_repeated_{unit}_text"] = len("".join(repeats(parts))) / len(text)
    measures |= {f"max_top_{n}gram": top_characters(words, n) / len(text) for n in (2, 3, 4)}
    return measures | {f"max_repeated_{n}grams": repeated_characters(words, n) / len(text) for n in range(5, 11)}


def fineweb_measures(text):
    lines = filled_lines(text)
    return {
        "min_punctuated_lines": sum(line[-1] in ".!?。！？" for line in lines) / len(lines),
        "max_short_lines": sum(len(line) <= 30 for line in lines) / len(lines),
        "max_repeated_line_text": len("".join(repeats(lines))) / len(text.replace("\n", "")),
        "max_line_breaks": text.count("\n") / len(split_words(text)),
    }


def count_sentences(line):
    count, has_ended, has_begun = 1, False, False
    for word in split_words(line):
        if any(map(str.isalnum, word)):
            count, has_ended, has_begun = count + (has_ended and has_begun), False, True
        has_ended |= word in (".", "!", "?")
    return count


def c4_lines(text):
    """Those that are kept. None if the document is dropped."""
    kept = []
    for line in filled_lines(text):
        words, line = line.split(), re.sub(r"\[\d*\]|\[edit\]|\[citation needed\]", "", line)
        if max(map(len, words)) > 1000 or len(words) < 3 or not re.search(r"""[.?!"']$(?<!\.\.\.)""", line):
            continue
        if "lorem ipsum" in line.lower() or ("{" in line and "javascript" not in line.lower()):
            return None
        if not any(phrase in line.lower() for phrase in ["javascript", *NOTICES]):
            kept.append(line.strip())
    return kept if len(kept) >= 5 or sum(map(count_sentences, kept)) >= 5 else None
