"""Feeds damaged journals and reports to everything that reads them. Any exception but a refusal escapes."""

import contextlib
import fcntl
import itertools
import json
import os
import struct
import tempfile
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

from hangsafe._base import settings
from hangsafe._diagnosis.text import full
from hangsafe_watchdog.evidence.jobs import Job as WatchedJob
from hangsafe_watchdog.evidence.journals import has_owner
from hangsafe_watchdog.evidence.procfs import Process
from hangsafe_watchdog.respond import report_files
from hangsafe_watchdog.respond.watcher import Watcher
from hangsafe_watchdog.serve.metrics import Metrics
from hangsafe_watchdog.serve.overview import process_rows, row_of
from hangsafe_watchdog.serve.pages import report_page
from tests.jobs import Job
from tests.watchdog.programs import DEADLOCK

ODD_VALUES = [None, True, -1, 0, 10**400, 1e308, float("nan"), "", "\ud800\x1b[2J<script>", [], [[]], {}, {"a": [1]}]
ODD_WORDS = [0, 1, 2**31 - 1, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]
HEADER_BYTES = 192  # up to its table of kinds


def samples(folder):
    """A deadlocked job's journal and its report."""
    env = {"HANGSAFE_JOURNAL_DIR": str(folder / "journals")}
    with Job(folder / "sample", DEADLOCK, watch=["--on-hang=report"], env=env) as job:
        job.send()
        job.wait_for_report("deadlock")
        return next(folder.glob("journals/*/*.journal")).read_bytes(), job.report_paths[0].read_bytes()


def corrupt_journals(original, folder, count, random):
    used = [offset for offset in range(0, len(original), 8) if original[offset : offset + 8] != bytes(8)]
    options = settings.load({"HANGSAFE_STALL_AFTER": "0.000001"})
    path, outcomes = folder / "1-1-1.journal", Counter()
    path.write_bytes(original)
    for _ in range(count):
        with open(path, "r+b", buffering=0) as file:
            if random.random() < 0.8:
                _own(file)
            offsets = [random.choice(used) + random.choice([0, 0, 4, 8]) for _ in range(random.choice([1, 3, 30]))]
            for offset in offsets:
                copied = random.choice(used)
                word = struct.pack("Q", random.choice(ODD_WORDS))
                damage = random.choice([word, original[copied : copied + 8], random.randbytes(random.choice([1, 8]))])
                os.pwrite(file.fileno(), damage, offset)
            if truncated := random.random() < 0.05:
                file.truncate(random.randrange(len(original)))
            outcomes[_watch(path, options)] += 1
            for offset, size in [(0, len(original))] if truncated else [(offset, 8) for offset in offsets]:
                os.pwrite(file.fileno(), original[offset : offset + size], offset)
    return outcomes


def odd_headers(original, folder):
    """Every odd word in each of the header's counters and times. Most are 0, so random damage seldom meets them."""
    options = settings.load({"HANGSAFE_STALL_AFTER": "0.000001"})
    path, outcomes = folder / "1-1-1.journal", Counter()
    path.write_bytes(original)
    with open(path, "r+b", buffering=0) as file:
        _own(file)
        for offset, word in itertools.product(range(0, HEADER_BYTES, 8), ODD_WORDS):
            os.pwrite(file.fileno(), struct.pack("Q", word), offset)
            outcomes[_watch(path, options)] += 1
            os.pwrite(file.fileno(), original[offset : offset + 8], offset)
    return outcomes


def _own(file):
    """As if its process lived."""
    fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0))


def _watch(path, options):
    job = WatchedJob("job.py", Process(0, 0), lambda: [path], list, [], {}, False, options, discovered=True)
    watcher = Watcher(options)
    with tempfile.TemporaryFile("w+") as messages, contextlib.redirect_stderr(messages):
        for _ in range(3):
            watcher.look([job])
        messages.seek(0)
        assert watcher.errors == 0, messages.read()
    (status,) = watcher.statuses
    row_of(status), process_rows(status), has_owner(path)
    list(text_string_to_metric_families(Metrics(watcher).text().decode()))
    for record in watcher.incidents.records():
        _show(watcher.incidents.report_of(record))
    return "read" if status.processes else "refused"


def corrupt_reports(original, count, random):
    return Counter(_read(_with_odd_bytes(original, random)) for _ in range(count))


def odd_reports(original):
    """Every odd value in every field. A sample of them would depend on the report, which differs from run to run."""
    report, outcomes = json.loads(original), Counter()
    for parent, key in dict(_fields(report)).values():
        right = parent[key]
        for parent[key] in ODD_VALUES:
            outcomes[_read(json.dumps(report).encode())] += 1
        parent[key] = right
    return outcomes


def _fields(parent, path=()):
    """With their paths, in which the items of a list are all one."""
    for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
        inner = (*path, key if isinstance(key, str) else 0)
        yield inner, (parent, key)
        if isinstance(value, (dict, list)):
            yield from _fields(value, inner)


def _with_odd_bytes(original, random):
    data = bytearray(original)
    for _ in range(random.choice([1, 1, 10])):
        data[random.randrange(len(data))] = random.randrange(256)
    return bytes(data[: random.randrange(len(data))] if random.random() < 0.1 else data)


def _read(data):
    try:
        report = report_files.decoded(data)
    except ValueError:
        return "refused"
    _show(report)
    return "read"


def _show(report):
    text, page = full(report), report_page(report)
    assert "\x1b" not in text + page and "<script" not in page
    text.encode(), page.encode()
