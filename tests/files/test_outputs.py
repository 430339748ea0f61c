import pytest

from bertforge.files import outputs
from bertforge.files.errors import UserError


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(ZeroDivisionError), outputs.new_folder(tmp_path / "out") as temporary:
        (temporary / "half").write_text(str(1 / 0))
    assert not list(tmp_path.iterdir())
    with outputs.new_folder(tmp_path / "out") as temporary:
        (temporary / "whole").touch()
        assert not (tmp_path / "out").exists()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "whole"]


def test_a_lock_ends_with_its_holder(tmp_path):
    for _ in range(2):
        with outputs.exclusive(tmp_path), pytest.raises(UserError, match="another job"), outputs.exclusive(tmp_path):
            pass
