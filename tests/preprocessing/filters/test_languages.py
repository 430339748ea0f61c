import random

import numpy as np
import pytest
from py3langid import langid

from bertforge.cli.arguments import parse_arguments
from bertforge.cli.config import compose_settings
from bertforge.files.errors import UserError
from bertforge.preprocessing.filter_settings import GopherSettings
from bertforge.preprocessing.filters.chain import chosen_filters
from bertforge.preprocessing.filters.detector import Detector, detector, sample_of
from bertforge.preprocessing.readers.documents import text_of
from bertforge.preprocessing.settings import PreprocessSettings, SourceSettings
from support.filtering import filtered, real_texts, reasons

RULES = ["gopher", "c4", "fineweb"]
NORWEGIAN = "Regjeringen la i dag frem et forslag til ny lov, men flere av partiene på Stortinget er ikke enige."
UNCLEAR = "Home | About | Contact | Login | Cart"


@pytest.fixture(scope="module")
def prose():
    """English, German and Chinese."""
    names = ("enwiki-extracted-recent/AA/wiki_00", "german", "chinese")
    return [max(real_texts(name), key=len)[:6000].rpartition("\n")[0].strip() for name in names]


def test_the_probabilities_are_py3langids_and_do_not_depend_on_the_batch(prose):
    samples = [*map(sample_of, [*prose, *real_texts("commoncrawl-wet")]), NORWEGIAN, "Ово је српски језик.", "?"]
    ours, model = detector().probabilities(samples), langid.IDENTIFIER
    parts = model.nb_ptc, model.nb_pc, model.nb_classes, model.tk_nextmove, model.tk_output
    library = langid.LanguageIdentifier(*parts, norm_probs=True, tk_row=model.tk_row)
    for sample, row in zip(samples[:-1], ours, strict=False):
        expected = dict(library.rank(sample))
        np.testing.assert_allclose(row, [expected[code] for code in detector().languages], atol=1e-3)
    assert np.array_equal(ours, np.concatenate([detector().probabilities([sample]) for sample in samples]))


def test_each_document_is_kept_or_dropped_by_its_own_language(prose):
    behind_a_menu = "Home\nAbout us\nSign in to your account\n" * 10 + prose[1]
    texts = [*prose, behind_a_menu, prose[1].upper(), NORWEGIAN, UNCLEAR]
    unsure = "language not sure enough (min_language_score)"
    assert reasons(texts, keep_languages=["en", "DE"]) == [None, None, "language zh", None, None, "language no", unsure]
    kept = [not reason for reason in reasons(texts, keep_languages=["en", "zh-TW"], min_language_score=None)]
    assert kept == [True, False, True, False, False, False, True]


def test_norwegian_is_not_false(tmp_path):
    (tmp_path / "job.yaml").write_text("keep_languages: [no, en]\n")
    for words in (["keep_languages=[no,en]"], ["--config-dir", str(tmp_path), "--config-name", "job"]):
        (chosen,) = chosen_filters(compose_settings("preprocess", parse_arguments(words)))
        assert chosen.settings["languages"] == ["en", "no"]


def test_a_sources_language_settles_only_what_the_detector_cannot(prose):
    assert reasons([*prose[:2], UNCLEAR], "en", keep_languages=["en"]) == [None, "language de", None]
    swiss = filtered(prose, "gsw", keep_languages=["gsw"])
    assert len(swiss.kept) == 3 and "does not know gsw" in next(iter(swiss.counts.steps["keep_languages"].notes))
    assert reasons(["Too short."], "de", filters=RULES) == [None]
    assert reasons(prose[1:2], "en", filters=RULES) != [None]
    assert reasons(prose[1:2], "en", filters=RULES, keep_languages=["en", "de"]) == [None]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"keep_languages": ["english"]}, "keep_languages: english is not known. Choose from .* de, "),
        ({"filters": ["c4"], "rule_languages": ["xx"]}, "rule_languages: xx is not known"),
        ({"keep_languages": ["en"], "sources": {"a": SourceSettings(language="de")}}, "sources.a.language=de, but"),
    ],
)
def test_languages_that_cannot_be_meant_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        chosen_filters(PreprocessSettings(**keys))


def test_the_rules_pass_other_languages_untouched_unless_they_are_asked_for(prose):
    result = filtered(prose[1:], filters=RULES)
    assert list(map(text_of, result.kept)) == prose[1:]
    for name in RULES:
        notes = {"documents in other languages were not judged (rule_languages)": 2}
        assert result.counts.steps[name].notes == notes

    german, chinese = reasons(prose[1:], filters=RULES, rule_languages=["en", "de"])
    assert "gopher.min_stop_words" in german and chinese is None
    assert all(reasons(prose[1:], filters=RULES, rule_languages=["all"]))
    gopher = GopherSettings(stop_words=["der", "und"])
    assert reasons(prose[1:2], filters=["gopher"], rule_languages=["de"], gopher=gopher) == [None]


def test_junk_that_is_taken_for_another_language_does_not_escape_the_rules():
    rng = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdgklmnpstw" for vowel in "aeiou"]
    junk = [
        " ".join("".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(200)),
        " ".join("".join(rng.choices("acgt", k=10)) for _ in range(90)),
        rng.randbytes(900).decode("cp1251", "replace"),
        rng.randbytes(400).hex(" "),
        "Jetzt günstige Schuhe kaufen und sparen. " * 60,
        "\n".join(f"Größe {rng.random():.9f} | {rng.random():.9f}" for _ in range(40)),
        "Lorem ipsum dolor sit amet, consectetur adipiscing elit, sed do eiusmod tempor incididunt ut labore.",
    ]
    best = detector().probabilities(list(map(sample_of, junk))).argmax(axis=1)
    assert "en" not in [detector().languages[index] for index in best]
    assert all(reasons(junk, filters=RULES))


@pytest.mark.parametrize("keep", [[], ["en", "de"]])
def test_a_documents_language_is_detected_once_even_if_it_is_edited(keep, prose, monkeypatch):
    seen, real = [], Detector.probabilities
    monkeypatch.setattr(Detector, "probabilities", lambda self, samples: real(self, seen.extend(samples) or samples))
    result = filtered([f"Menu\n{text}" for text in prose], filters=["c4", "fineweb", "gopher"], keep_languages=keep)
    assert len(seen) == 3 and result.counts.steps["c4"].trimmed
