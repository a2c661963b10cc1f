import json
import os
import random

from hangsafe._diagnosis.decoding import ReportError
from hangsafe._diagnosis.report import Cause, Frame, Link, Report, Stack, Thread
from hangsafe._diagnosis.sites import Site
from hangsafe._diagnosis.text import brief, full
from tests.diagnosis.graphs import LOCK_AND_VAR, deadlock


def complete_report(name="worker"):
    report = deadlock([{**each, "name": name} for each in LOCK_AND_VAR])
    report.job.name, report.notes, report.environment = name, [name], {"command": [name], name: {name: name}}
    report.threads = [
        Stack([Thread(1, 1, name), Thread(1, 2, name)], [Frame(name, name, 3), Frame(name, name, 0, True)])
    ]
    return report


def test_the_short_text():
    report = deadlock(LOCK_AND_VAR)
    report.seconds = 0.04
    assert brief(report, "my reports/1.json") == (
        "hangsafe: DEADLOCK in train.py (pid 4121), proven after 0.04 s\n"
        "\n"
        '  MainThread is deadlocked waiting for var "batch" at train.py:52. The waits form a cycle: '
        "MainThread waits for var\n"
        '  "batch" and op "decode" on cpu-0 waits for lock "stats".\n'
        "\n"
        '  MainThread holds lock "stats" and waits for var "batch"     train.py:52\n'
        '  └─ var "batch" is in use by op "decode", running on cpu-0   train.py:47\n'
        '     └─ cpu-0 waits for lock "stats", held by MainThread      train.py:18\n'
        "\n"
        '  Try: release lock "stats" before waiting at train.py:52.\n'
        "  Stacks and environment: hangsafe show 'my reports/1.json'"
    )


def test_the_least_report_and_fields_from_a_later_release_are_read():
    cause = {"kind": "lock-cycle", "hint": "what to try", "sites": [{"file": "/a.py", "line": 41, "function": "f"}]}
    data = {"version": 1, "verdict": "deadlock", "summary": "Stuck.", "cause": cause, "added_later": 1}
    assert brief(Report.from_json(data)) == "hangsafe: DEADLOCK\n\n  Stuck.\n\n  Try: what to try"


def test_names_from_the_job_stay_text():
    text = full(complete_report("größe\x1b[2J\n\udc80"))
    assert "größe\\x1b[2J\\n\\udc80" in text
    assert text.replace("\n", "").isprintable()


def test_an_edited_report_is_shown_or_refused():
    rng, original = random.Random(0), json.dumps(complete_report().to_json())
    refused = 0
    for _ in range(1000):
        data = holder = json.loads(original)
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], dict | list) or not holder[key] or rng.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = rng.choice([None, True, -1, 10**400, float("nan"), float("inf"), "", [], {}, [{}]])
        try:
            assert full(Report.from_json(data)).startswith("hangsafe: ")
        except ReportError:
            refused += 1
    assert 0 < refused < 1000


def test_source_is_quoted_in_its_own_encoding_and_only_from_files(tmp_path):
    (tmp_path / "old.py").write_bytes("# coding: latin-1\r\n  größe.wait()\r\n".encode("latin-1"))
    os.mkfifo(tmp_path / "fifo.py")
    assert Site(str(tmp_path / "old.py"), 2, "f").quoted().code == "größe.wait()"
    for name, line in ("old.py", 99), ("fifo.py", 1), ("missing.py", 1):
        assert Site(str(tmp_path / name), line, "f").quoted().code == ""


def test_the_tree_joins_siblings_and_keeps_the_culprits_code():
    site = Site("/home/a/a_training_script_with_a_long_name.py", 7, "f", "with statistics_of_this_epoch:")
    chain = [Link(0, "main"), Link(1, "first"), Link(2, "x" * 68, site, at_fault=True), Link(1, "second")]
    lines = brief(Report("deadlock", "Stuck.", Cause("lock-cycle"), chain=chain)).splitlines()[4:]
    assert [line[:10] for line in lines[:3]] == ["  main", "  ├─ first", "  │  └─ xx"]
    assert [line.strip() for line in lines[3:]] == [site.code, "└─ second"]
