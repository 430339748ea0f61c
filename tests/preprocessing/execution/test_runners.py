import logging
import re
import sys

import pytest

from bertforge.files.errors import UserError
from bertforge.preprocessing.execution.beam_flags import check_flags
from support.commands import REPOSITORY, bertforge, contents


@pytest.mark.slow
def test_flinks_runner_starts_one_job_server_and_gives_the_same_bytes(corpus, vocab, tmp_path):
    java, jar = tmp_path / "java", tmp_path / "events.jar"
    java.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{REPOSITORY}/tests/support/job_server.py" "$@"\n')
    java.chmod(0o755)
    jar.touch()
    job = ["preprocess", f"input={corpus}", f"tokenizer={vocab}", "dupe_factor=1", "language=en", "workers=1"]
    flags = f"runner_options=[--job_server_java_launcher={java},--flink_job_server_jar={jar}]"
    bertforge(*job, "runner=FlinkRunner", flags, "out=flink", cwd=tmp_path)
    bertforge(*job, "out=local", cwd=tmp_path)
    assert jar.read_text().split() == ["start", "job", "job", "job"]
    assert contents(tmp_path / "flink") == contents(tmp_path / "local")


@pytest.mark.parametrize(
    ("runner", "flag"),
    [
        ("FlinkRunner", "--flink_master=127.0.0.1:1"),
        ("SparkRunner", "--spark_master_url=spark://127.0.0.1:1"),
        ("PortableRunner", "--job_endpoint=127.0.0.1:1"),
    ],
)
def test_workers_in_beams_own_image_are_refused(runner, flag):
    with pytest.raises(UserError, match="Add --environment_type"):
        check_flags(runner, [flag])
    check_flags(runner, [flag, "--environment_type=PROCESS"])
    check_flags(runner, [flag, "--environment_config=our/image"])


def test_flags_that_the_runner_would_drop_are_named(caplog):
    caplog.set_level(logging.WARNING, "bertforge")
    flags = ["--direct_running_mode", "in_memory", "--flink_master=a", "--no_such_flag", "--direct_num_workers=2"]
    check_flags("local", flags)
    check_flags("dask", ["--dask_connection_limit=9"])
    assert re.findall("has no use for (.*) in runner_options", caplog.text) == [" ".join(flags[2:])]
    with pytest.raises(UserError, match="runner_options: argument --direct_running_mode: invalid choice: 'fast'"):
        check_flags("local", ["--direct_running_mode=fast"])
