"""The real script, on a real Slurm of two nodes with pretend GPUs."""

import os
import re
import signal
import sysconfig

import pytest
import torch
import transformers

from support import wandb_files
from support.commands import REPOSITORY, bertforge, read_metrics
from support.task_files import write_task_files

pytestmark = pytest.mark.slow

SCRIPT = REPOSITORY / "slurm/pretrain_large.sh"
INSTALLED = {"BERTFORGE": f"{sysconfig.get_path('scripts')}/bertforge"}
TINY = ["model=tiny", "steps=6", "batch_size=16", "log_every=1", "model.dropout=0"]


@pytest.fixture
def home(shards, tmp_path):
    """A folder to submit from, with shards in the default place."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/shards").symlink_to(shards)
    return tmp_path


@pytest.mark.parametrize(("flag", "ranks"), [("--gpus-per-node=2", 4), ("--gres=gpu:1", 2)])
def test_two_nodes_train_as_one_process_does_and_log_one_wandb_run(flag, ranks, cluster, forked, home):
    out, command = "runs/a b=é", INSTALLED if ranks == 2 else forked
    state, log = cluster.submit(flag, SCRIPT, *TINY, "device=cpu", f"out={out}", cwd=home, **command)
    assert state == "COMPLETED", log

    (file,) = (home / out).glob("wandb/offline-run-*/*.wandb")
    records = wandb_files.read_records(file)
    config, logged = wandb_files.config(records), [row for row in wandb_files.history(records) if "loss" in row]
    assert (config["resolved"]["ranks"], config["model"]["layers"], config["optimizer"]["name"]) == (ranks, 2, "lamb")
    assert [row["step"] for row in logged] == [1, 2, 3, 4, 5, 6]
    assert all(row["tokens_per_second"] > 0 and row["mfu"] > 0 for row in logged)

    bertforge("pretrain", *TINY, "recipe=nvidia", "device=cpu", "data=data/shards", "out=alone", cwd=home)
    alone = [row["loss"] for row in read_metrics(home / "alone")]
    assert [row["loss"] for row in logged] == pytest.approx(alone, abs=1e-4)
    assert transformers.BertForPreTraining.from_pretrained(home / out / "model").config.hidden_size == 128


def shell_script(path, body):
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(("name", "nodes"), [("large", (1, 2)), ("base", (1,)), ("modernbert", (1,))])
def test_with_no_arguments_it_starts_eight_tasks_a_node_in_the_sites_container(name, nodes, cluster, home):
    model = "modernbert_large" if name == "modernbert" else name  # whose own recipe outranks the scripts' default
    container = shell_script(
        home / "container", 'echo "$SLURMD_NODENAME $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $* $BERTFORGE_DEFAULTS"'
    )
    script = SCRIPT.with_name(f"pretrain_{name}.sh")
    job = cluster.start(script, cwd=home, BERTFORGE_CONTAINER=f"{container} image")
    state, log = cluster.outcome(job, home)
    assert resources(cluster, job) == f"cpu={32 * len(nodes)},mem={500 * len(nodes)}G,node={len(nodes)}"
    rest = f"0,1,2,3,4,5,6,7 image bertforge pretrain data=data/shards out=runs/{model} model={model} recipe=nvidia"
    assert state == "COMPLETED"
    assert sorted(log.splitlines()) == [f"node{node} {task} {rest}" for node in nodes for task in range(8)]


def resources(cluster, job):
    return re.search(r"TRES=(cpu=\d+,mem=\w+,node=\d+)", cluster.run("scontrol", "show", "job", job))[1]


@pytest.mark.parametrize(
    ("script", "flags", "expected", "tasks"),
    [
        ("pretrain_large", "--gres=gpu:a100:2 --ntasks-per-node=2 -c 3 --mem-per-cpu=1G", "cpu=12,mem=12G,node=2", 4),
        ("pretrain_base", "--gpus-per-node=a100:2 --cpus-per-gpu=3 --mem-per-gpu=2G", "cpu=6,mem=4G,node=1", 2),
        ("finetune", "--gres gpu:a100:1 --cpus-per-task=3 --mem 5G", "cpu=3,mem=5G,node=1", 1),
    ],
)
def test_submit_takes_the_flags_that_sbatch_refuses_beside_a_scripts_own(script, flags, expected, tasks, cluster, home):
    shown = shell_script(home / "shown", 'echo "$SLURM_CPUS_PER_TASK ${*: -1}"')
    command = [SCRIPT.with_name("submit.sh"), "--parsable", *flags.split(), SCRIPT.with_name(f"{script}.sh")]
    job = cluster.run(*command, "out=a $b", cwd=home, BERTFORGE=shown).strip()
    assert cluster.outcome(job, home) == ("COMPLETED", "3 out=a $b\n" * tasks)
    assert resources(cluster, job) == expected


def test_a_job_from_an_interactive_one_starts_and_its_first_task_may_end_long_after_the_others(cluster, home):
    # The cluster's WaitTime is one second.
    last = shell_script(home / "last", '((SLURM_PROCID)) || { sleep 3; echo "ended, bound to [$SLURM_CPU_BIND]"; }')
    interactive = ["salloc", "--quiet", "--gpus=1", "--ntasks-per-gpu=1", "--mem-per-cpu=1G"]
    submit = ["sbatch", "--parsable", "--gpus-per-node=1", "--mem=2G", SCRIPT]
    job = cluster.run(*interactive, *submit, cwd=home, BERTFORGE=last, SLURM_CPU_BIND="quiet,mask_cpu:0x100").strip()
    assert cluster.outcome(job, home) == ("COMPLETED", "ended, bound to []\n")


def test_the_first_releases_scripts_can_still_choose_the_model_and_the_command(cluster, home):
    echo = {"BERTFORGE": "/bin/echo", "cwd": home}
    one_task = ["--nodes=1", "--gpus-per-node=1", SCRIPT]
    planned = cluster.submit(*one_task, "--cfg", "job", BERTFORGE_MODEL="base", cwd=home, **INSTALLED)[1]
    assert "out: runs/base" in planned and "layers: 12" in planned and "batch_size: 65536" in planned
    assert cluster.submit(*one_task, "task=ner", BERTFORGE_COMMAND="finetune", **echo)[1] == "finetune task=ner\n"


def test_without_the_default_data_it_prints_the_command_that_makes_it(cluster, tmp_path):
    state, log = cluster.submit(SCRIPT, cwd=tmp_path)
    assert state == "FAILED" and "bertforge preprocess input=" in log and "out=data/shards" in log


def test_a_url_for_data_reaches_the_command_as_it_is(cluster, tmp_path):
    one_task = ["--nodes=1", "--gpus-per-node=1", SCRIPT, "data=s3://bucket/shards"]
    assert cluster.submit(*one_task, BERTFORGE="/bin/echo", cwd=tmp_path)[1] == "pretrain data=s3://bucket/shards\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="here torch can use a GPU")
def test_gpus_that_torch_cannot_use_stop_the_job(cluster, forked, home):
    state, log = cluster.submit("--gpus-per-node=1", SCRIPT, *TINY, cwd=home, **forked)
    assert state == "FAILED" and "error: Slurm gave this job GPUs" in log and "Traceback" not in log
    assert not (home / "runs").exists() and "requeueing" not in log


def wait_for_a_step(cluster, folder):
    cluster.wait_for(["sh", "-c", f"cat {folder}/runs/large/metrics.jsonl || true"], "loss", 120)


def test_at_its_time_limit_a_job_requeues_itself_and_finishes_both_phases_as_one_run(cluster, two_lengths, tmp_path):
    wrapper = shell_script(tmp_path / "wrapper", f'echo $$ >>pids\nexec {INSTALLED["BERTFORGE"]} "$@"')
    sizes = ["steps=100", "batch_size=4", "phase2.steps=10", "phase2.batch_size=2"]
    job = [*TINY, f"data={two_lengths}", "device=cpu", *sizes]
    number = cluster.start("--gpus-per-node=1", "--time=30", SCRIPT, *job, cwd=tmp_path, BERTFORGE=wrapper)
    wait_for_a_step(cluster, tmp_path)

    # Slurm looks at time limits twice a minute. The ranks are held until its warning, which comes with a SIGCONT.
    for pid in (tmp_path / "pids").read_text().split():
        os.kill(int(pid), signal.SIGSTOP)
    cluster.run("scontrol", "update", f"JobId={number}", "TimeLimit=5")
    cluster.wait_for(["scontrol", "show", "job", number], r"JobState=PENDING(.|\n)*Restarts=1", 200)
    cluster.run("scontrol", "update", f"JobId={number}", "TimeLimit=30")
    state, log = cluster.outcome(number, tmp_path)

    assert state == "COMPLETED" and "and stopped, as asked" in log and "resuming from" in log, log
    rows = read_metrics(tmp_path / "runs/large")
    assert [row["step"] for row in rows] == list(range(1, 111))
    assert [row["lr"] for row in rows[100:103]] == pytest.approx([2e-3, 4e-3, 4e-3 * 0.8**0.5])
    files = sorted(tmp_path.glob("runs/large/wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    logged = [row for file in files for row in wandb_files.history(wandb_files.read_records(file)) if "loss" in row]
    assert [row["step"] for row in logged] == list(range(1, 111))


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, home):
    number = cluster.start("--gpus-per-node=1", SCRIPT, *TINY, "steps=100000", "device=cpu", cwd=home, **INSTALLED)
    wait_for_a_step(cluster, home)
    cluster.run("scancel", number)
    state, log = cluster.outcome(number, home)
    assert state == "CANCELLED" and "Restarts=0" in cluster.run("scontrol", "show", "job", number), log
    assert (home / f"runs/large/checkpoints/step-{read_metrics(home / 'runs/large')[-1]['step']:08}").is_dir(), log


def test_a_lost_task_requeues_the_job_but_not_for_ever(cluster, home):
    dies = shell_script(home / "dies", "((SLURM_PROCID)) && kill -9 $$; exec sleep 60")
    state, log = cluster.submit("--gpus-per-node=1", SCRIPT, cwd=home, BERTFORGE=dies, BERTFORGE_RETRIES=1)
    assert state == "FAILED" and log.count("requeueing") == 1 and "node2: task 1: Killed" in log, log
    assert "is not requeued" in log


def test_fine_tuning_takes_the_same_path(cluster, forked, small_model, tmp_path):
    job = ["task=ner", f"init={small_model}", f"data={write_task_files(tmp_path)}/conll", "device=cpu", "out=run"]
    state, log = cluster.submit("--nodes=2", SCRIPT.with_name("finetune.sh"), *job, "steps=2", cwd=tmp_path, **forked)
    assert state == "COMPLETED" and "ranks=2" in log and log.count("64 examples  f1") == 1, log
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert "val_f1" in wandb_files.history(wandb_files.read_records(file))[-1]
