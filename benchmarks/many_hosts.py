"""The traffic and the time of `--peers auto`, with the real links and policy, and simulated ranks. It needs root.

unshare --net sh -c 'ip link set lo up; python -m benchmarks.many_hosts [--hosts 16 128 512]'

The network namespace makes its loopback count only this traffic, headers included.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from pathlib import Path

from benchmarks.many_ranks import Rank, hung_job
from hangsafe._diagnosis.describe import describe
from hangsafe._diagnosis.facts import Look, Recording, Seen
from hangsafe._diagnosis.graph import Node
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.report import Job
from hangsafe_watchdog.evidence.ranks.links import Hub, Spoke
from hangsafe_watchdog.judge.policy import Policy

WORLD, RANKS_A_HOST, STALL_AFTER_S, LOOK_EVERY_S, IDLE_S = "job.1", 8, 30, 0.25, 10
LINK = WORLD, "127.0.0.1", "a token"


def bytes_sent() -> int:
    return int(Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0])


def aged(ranks: list[Rank], began: float) -> list[Rank]:
    for node in (node for rank in ranks for node in rank.nodes if node["kind"] != "world"):
        node["since_ns"], seconds = int(began * 1e9), time.monotonic() - began
        if node.get("wait"):
            node["wait"].update(since_ns=node["since_ns"], seconds=seconds, quiet_for=seconds)
    return ranks


def other_hosts(ranks: list[Rank], began: multiprocessing.sharedctypes.Synchronized[float]) -> None:
    """One process stands in for all their watchers, so each looks only once a second."""
    hosts = {Spoke(*LINK, at): ranks[at : at + RANKS_A_HOST] for at in range(RANKS_A_HOST, len(ranks), RANKS_A_HOST)}
    while True:
        next_round = time.monotonic() + 1
        for spoke, own in hosts.items() if began.value else ():
            spoke.abroad(WORLD, waiting=True)
            if spoke.exchange.asked_for():
                seen = [
                    Seen(rank.pid, [Node(each, rank.pid) for each in rank.nodes]) for rank in aged(own, began.value)
                ]
                spoke.exchange.offer(1, {WORLD}, seen, False, False, lambda world, rank: [])
        time.sleep(max(next_round - time.monotonic(), 0))


def measure(hosts: int) -> None:
    ranks, began = hung_job(hosts * RANKS_A_HOST, "stuck"), multiprocessing.Value("d", 0.0)
    others = multiprocessing.get_context("fork").Process(target=other_hosts, args=(ranks, began), daemon=True)
    others.start()
    hub, policy = Hub(*LINK), Policy(STALL_AFTER_S, 600)
    while len(hub.exchange.peers) < hosts - 1:
        time.sleep(0.1)
    before = bytes_sent()
    time.sleep(IDLE_S)
    idle = (bytes_sent() - before) / IDLE_S

    before, cpu, began.value = bytes_sent(), time.process_time(), time.monotonic()
    findings = []
    while not findings and time.monotonic() - began.value < 10 * STALL_AFTER_S:
        time.sleep(LOOK_EVERY_S)
        own = tuple(
            Recording(each.pid, each.pid, tuple(each.nodes)) for each in aged(ranks[:RANKS_A_HOST], began.value)
        )
        now, abroad = time.monotonic(), {WORLD: hub.abroad(WORLD, waiting=True)}
        judgement = policy.judge(Look(time.monotonic_ns(), now, now, (), (), recordings=own, abroad=abroad))
        findings = [each for each in judgement.findings if each["verdict"] != "slow"]
    report = describe(Hang.found(findings[0], judgement.graph), Job("train.py"))
    seconds, cpu = time.monotonic() - began.value, time.process_time() - cpu
    busy = (bytes_sent() - before) / seconds
    others.kill()
    assert report.cause.ranks == [len(ranks) // 3], report.summary
    print(
        f"| {hosts} | {idle / 1e3:.0f} kB/s | {busy / 1e6:.1f} MB/s | {cpu / seconds:.0%} | "
        f"{seconds - STALL_AFTER_S:.1f} s |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[16, 128, 512])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Hosts | Traffic with no old wait | With one | CPU of rank 0's watcher | Named after the threshold |")
    for hosts in parser.parse_args().hosts:
        process = multiprocessing.get_context("fork").Process(target=measure, args=(hosts,))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
