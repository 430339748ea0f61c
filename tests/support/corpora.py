"""Reading a corpus file as a job's workers do, and made-up prose to put in one."""

from collections import Counter
from unittest import mock

from bertforge.preprocessing.readers import sections
from bertforge.preprocessing.readers.formats import cut_file, parse_section
from bertforge.preprocessing.readers.sections import ReadOptions

_SUBJECTS = ("The harbour master", "A stray dog", "Her uncle", "The last bus", "Every lighthouse", "One of the twins")
_VERBS = ("came back", "stood still", "was painted green", "had gone north", "rang twice", "slept badly")
_TIMES = ("before dawn", "all through March", "when the tide turned", "on the third day", "for no clear reason")


def prose(rng, sentences=3):
    return " ".join(f"{rng.choice(_SUBJECTS)} {rng.choice(_VERBS)} {rng.choice(_TIMES)}." for _ in range(sentences))


def read(path, section_size=None, dropped=None, changed=None, **options):
    """The documents. What was left out and changed is added to `dropped` and `changed`."""
    found, options = [], ReadOptions(**options)
    dropped, changed = (Counter() if counts is None else counts for counts in (dropped, changed))
    with mock.patch.object(sections, "SECTION_CHARACTERS", section_size or sections.SECTION_CHARACTERS):
        for section in cut_file(path, options):
            found += parse_section(section, options)
            dropped += section.dropped
            changed += section.changed
    return found
