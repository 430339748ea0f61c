import pytest

from bertforge.files import outputs


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(KeyboardInterrupt), outputs.new_folder(tmp_path / "out") as temporary:
        (temporary / "half").write_text("written before the interruption")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with outputs.new_folder(tmp_path / "out") as temporary:
        (temporary / "whole").touch()
        assert not (tmp_path / "out").exists()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "whole"]
