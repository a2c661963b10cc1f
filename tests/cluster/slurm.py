"""deploy/train.sbatch under a real Slurm, and its hang through the daemon, Prometheus and Alertmanager to a webhook."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.jobs import Daemon, Job

DEPLOY = Path(__file__).parents[2] / "deploy"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=localhost CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
TRAIN = """
    import queue, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    for step in range(5):
        if step == 3 and dist.get_rank() == 1:
            queue.Queue().get()
        dist.all_reduce(torch.ones(4))
"""

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged", "prometheus", "prometheus-alertmanager"])),
    reason="needs Debian's slurm-wlm, munge, prometheus and prometheus-alertmanager",
)


def start_slurm(stack, folder):
    """Returns the variables that its commands need."""
    subprocess.run(["hostname", "localhost"], check=True)
    subprocess.run("ip link add here up type veth peer name there".split(), check=True)
    stack.callback(subprocess.run, "ip link delete here".split())
    subprocess.run("ip addr add 10.79.0.1/24 dev here".split(), check=True)  # Slurm resolves no name without one
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    env = {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [
        f"--{name}={folder}/munge.{name.removesuffix('-file')}"
        for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    munge = stack.enter_context(Job(folder / "munge", "", command=["munged", "--foreground", "--force", *files]))
    munge.until((folder / "munge.socket").exists)
    for name in "state", "spool":
        (folder / name).mkdir()
    for name in "slurmctld", "slurmd":
        server = stack.enter_context(Job(folder / name, "", command=[name, "-D"], env=env))
    server.until(
        lambda: b"idle\n" in subprocess.run(["sinfo", "-ho%T"], env=os.environ | env, capture_output=True).stdout
    )
    return env


def start_webhook(stack):
    messages = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["attachments"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"ok")

    server = stack.enter_context(HTTPServer(("127.0.0.1", 8065), Hook))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)
    return messages


@pytest.mark.timeout(400)
def test_a_rank_that_hangs_under_srun_is_named_in_a_message(tmp_path):
    with contextlib.ExitStack() as stack:
        messages, slurm = start_webhook(stack), start_slurm(stack, tmp_path)
        daemon = Daemon(tmp_path / "daemon", "/dev/shm/slurm", "--listen=127.0.0.1:9787", timeout=350)
        stack.enter_context(daemon)
        for name in "prometheus.yml", "alerts.yml", "alertmanager.yml":  # as they are shipped, but quicker
            (tmp_path / name).write_text(re.sub(r"\b(15s|20s|5m)$", "1s", (DEPLOY / name).read_text(), flags=re.M))
        for name, *options in (
            ("prometheus", "--storage.tsdb.path=data"),
            ("prometheus-alertmanager", "--storage.path=data", "--cluster.listen-address="),
        ):
            command = [name, f"--config.file={tmp_path}/{name.rpartition('-')[2]}.yml", *options]
            stack.enter_context(Job(tmp_path / name, "", command=command))

        # This cluster has one node and no GPU.
        (tmp_path / "train.sbatch").write_text(re.sub(".*--gpus.*\n", "", (DEPLOY / "train.sbatch").read_text()))
        sbatch = ["sbatch", "--wait", "--nodes=1", "--ntasks-per-node=3", tmp_path / "train.sbatch"]
        env = {**slurm, **daemon.job_env, "HANGSAFE_STALL_AFTER": "5", "HANGSAFE_KILL_AFTER": "30"}
        job = Job(tmp_path / "job", TRAIN, command=[*sbatch, sys.executable, "job.py"], env=env, timeout=350)
        stack.enter_context(job)

        message = job.until(lambda: [each for each in messages if "rank-stuck" in each["text"]], "a message")[0]
        print(message["title"], message["text"], sep="\n")
        assert message["title"] == "[firing] train is stalled on 127.0.0.1:9787 (rank-stuck)"
        assert daemon.metric("hangsafe_job_info", job_name="train", slurm_job_id="1") == 1
        link = re.search(r"Report: http://127.0.0.1:9787(/incident\?id=\w+)", message["text"])[1]
        assert job.wait() in (124, 128 + 15)  # srun ends the other tasks once one has ended
        print((job.folder / "slurm-1.out").read_text())

        daemon.until(lambda: daemon.metric("hangsafe_watcher_jobs") == 0 or not daemon.metric("hangsafe_hung"))
        page = daemon.get(link)[1]
        assert "Rank 1 has not got there" in page and f"job.py:{job.line('Queue().get')}" in page
        reports = [json.loads(path.read_text()) for path in job.folder.glob("hangsafe-reports/1/*.json")]
        assert [each["cause"]["ranks"] for each in reports if each["verdict"] != "slow"] == [[1]]
        assert daemon.metric("hangsafe_incidents_total", verdict="killed") is None
