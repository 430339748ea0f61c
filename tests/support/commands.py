"""Running the real command, and reading what it leaves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
BERTFORGE = [sys.executable, "-m", "bertforge.cli"]


def environment(**changes):
    """A user's environment, with W&B kept offline. A value of None removes the variable."""
    variables = {**os.environ, "WANDB_MODE": "offline", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": None, **changes}
    return {name: str(value) for name, value in variables.items() if value is not None}


def execute(command, expect=0, cwd=None, **variables):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=environment(**variables), timeout=900
    )
    assert result.returncode == expect, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def bertforge(*arguments, **options):
    return execute([*BERTFORGE, *arguments], **options)


def error_of(*arguments, **options):
    """The one error line of a command that must fail."""
    stderr = bertforge(*arguments, expect=1, **options).stderr
    errors = [line for line in stderr.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1 and "Traceback" not in stderr, stderr
    return errors[0]


def read_metrics(run, key="loss"):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if key in row]


def read_rows(shards, split="train", pattern="*"):
    """With plain pyarrow, as a user would."""
    import pyarrow as pa  # the kernels' tests run without it

    return pa.concat_tables(
        pa.ipc.open_file(path).read_all() for path in sorted(shards.glob(f"{split}/{pattern}.arrow"))
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shared_corpus(name, kind="corpora"):
    path = REPOSITORY.parent / "shared/data" / kind / name
    if not path.exists():
        pytest.skip(f"needs the sample data {name}, which is not part of the repository")
    return path


def hub_model(name):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip(f"needs {name} from the Hugging Face Hub, which cannot be reached")
    return name
