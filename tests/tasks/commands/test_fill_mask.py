import pytest
import transformers

from support.commands import bertforge, error_of, hub_model


@pytest.fixture(scope="module")
def init():
    return f"init={hub_model('google-bert/bert-base-uncased')}"


@pytest.mark.slow
def test_base_fills_masks_as_it_does_in_transformers(init, tmp_path):
    (tmp_path / "texts").write_text("The capital of France is [MASK].\r\n\r\n[MASK] is a [MASK].\r\n", "utf-8-sig")
    lines = bertforge("fill-mask", init, f"input={tmp_path}/texts", "top=2").stdout.splitlines()
    assert lines[:3] == ["The capital of France is [MASK].", "  paris 0.4168  lille 0.0714", "[MASK] is a [MASK]."]
    assert len(lines) == 5
    peer = transformers.pipeline("fill-mask", init.removeprefix("init="), top_k=2, device="cpu")
    for line, expected in zip(lines[3:], peer("[MASK] is a [MASK]."), strict=True):
        assert line.split()[::2] == [one["token_str"] for one in expected]
        assert list(map(float, line.split()[1::2])) == pytest.approx([one["score"] for one in expected], abs=1e-4)


@pytest.mark.parametrize(
    ("text", "message"), [("Où est [mask], a=b?", "there is no [MASK]"), ("[MASK] " * 511, "513 tokens")]
)
def test_a_text_that_cannot_be_filled_is_refused(text, message, init):
    assert message in error_of("fill-mask", init, f"text={text}")
