import asyncio
import gzip
import re
import time

import psutil
import pytest

from bertforge.preprocessing.execution.dask_cluster import dask_cluster
from bertforge.preprocessing.settings import DaskSettings
from support.commands import REPOSITORY, bertforge, contents

pytestmark = pytest.mark.slow


def test_two_dask_workers_on_two_nodes_give_the_same_bytes_though_one_is_killed(cluster, corpus, vocab, tmp_path):
    (tmp_path / "text").write_bytes(gzip.compress(corpus.read_bytes() * 40, 1))
    job = ["input=text", f"tokenizer={vocab}", "dedup=false", "dupe_factor=2"]
    bertforge("preprocess", *job, "out=local", "workers=1", cwd=tmp_path)
    inherited = {"SLURM_MEM_PER_NODE": 1024, "SLURM_CPU_BIND": "quiet,mask_cpu:0x100"}  # from an interactive job
    script = REPOSITORY / "slurm/preprocess.sh"
    number = cluster.start("--ntasks-per-node=1", script, *job, "out=dask", cwd=tmp_path, **inherited)

    deadline = time.monotonic() + 120
    while len(busy := list(tmp_path.glob("dask/.partial/*/.tokens-*"))) < 2:
        assert time.monotonic() < deadline, (tmp_path / f"slurm-{number}.out").read_text()
        time.sleep(0.02)
    (key,) = tmp_path.glob("dask/.partial/*/dask.pem")
    assert key.stat().st_mode & 0o777 == 0o600 and len(busy) == 2
    tasks = [one for one in psutil.process_iter(["cmdline"], []) if one.info["cmdline"][-1:] == [str(key)]]
    workers = {one.environ()["SLURMD_NODENAME"]: one for one in tasks if one.name() != "srun"}
    assert sorted(workers) == ["node1", "node2"] and "SLURM_CPU_BIND" not in workers["node1"].environ()
    workers["node2"].kill()

    state, log = cluster.outcome(number, tmp_path)
    assert state == "COMPLETED" and re.search("started 2 Dask workers at tls://", log) and "Traceback" not in log, log
    assert contents(tmp_path / "dask") == contents(tmp_path / "local")


def test_a_jobs_dask_cluster_lets_nobody_in_without_its_key(tmp_path):
    from distributed import Security
    from distributed.comm import connect

    async def greet(address, security):
        await (await connect(address, timeout=2, **security.get_connection_args("client"))).close()

    with dask_cluster(DaskSettings(), 0, tmp_path) as (address, _):
        asyncio.run(greet(address, own := Security()))
        stranger = Security.temporary()
        stranger.tls_ca_file = own.tls_ca_file  # it trusts the scheduler, so a refusal is the scheduler's
        with pytest.raises((OSError, RuntimeError)):
            asyncio.run(greet(address, stranger))
        with pytest.raises(OSError):
            asyncio.run(greet(address.replace("tls:", "tcp:"), Security(require_encryption=False)))
    assert not list(tmp_path.iterdir())
