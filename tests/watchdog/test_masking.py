import shlex

import pytest

from hangsafe._diagnosis.masking import Mask
from hangsafe._diagnosis.report import SavedFacts
from hangsafe_watchdog.judge.saved import judge_again, unpacked
from tests.jobs import Job


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train.py --api-key hunter2 --lr 0.1", "train.py --api-key *** --lr 0.1"),
        ("train.py '--password=hunter two'", "train.py --password=***"),
        ("train.py db.password=hunter2 lr=3", "train.py db.password=*** lr=3"),
        ("train.py --db postgres://me:hun@ter2@db/x", "train.py --db postgres://***@db/x"),
        ("train.py 'https://h/x?a=1&sig=hunter2&b=2'", "train.py 'https://h/x?a=1&sig=***&b=2'"),
        ("sh -c 'env TOKEN=hunter2 run --secret \"a b\" -v'", "sh -c 'env TOKEN=*** run --secret *** -v'"),
        ("""train.py '{"token": "hunter2", "lr": 1}'""", """train.py '{"token": ***, "lr": 1}'"""),
        ("train.py --wandbKey=hunter2 --dbPass x --keyId x", "train.py --wandbKey=*** --dbPass *** --keyId ***"),
        ("train.py --dataPath d --numKeypoints 9", "train.py --dataPath d --numKeypoints 9"),
        ("train.py hf_" + "a" * 30, "train.py ***"),
        ("train.py --login from-the-environment", "train.py --login ***"),
        ("train.py --tokenizer gpt2 --max-tokens 9 --monkey 1", "train.py --tokenizer gpt2 --max-tokens 9 --monkey 1"),
    ],
)
def test_command(command, expected):
    assert Mask({"MY_SECRET": "from-the-environment"}).command(shlex.split(command)) == shlex.split(expected)


def test_variables():
    variables = {"HF_TOKEN": "hunter2", "WANDB_API_KEY": "x", "HF_ENDPOINT": "https://me:pw@hub", "NCCL_DEBUG": "INFO"}
    assert Mask(variables).variables(variables) == {
        "HF_TOKEN": "***",
        "WANDB_API_KEY": "***",
        "HF_ENDPOINT": "https://***@hub",
        "NCCL_DEBUG": "INFO",
    }


@pytest.mark.parametrize(
    "text",
    [
        "curl -u me:hunter2 https://h/x",
        "curl --user me:hunter2",
        "https://hooks.slack.com/services/T01/B02/hunter2",
        "https://discord.com/api/webhooks/123/hunter2",
    ],
)
def test_text(text):
    assert "hunter2" not in Mask({})(text)


@pytest.mark.parametrize("text", ["died of KeyError: label", "waits at auth.py:12 for a lock"])
def test_what_only_looks_like_an_assignment_is_kept(text):
    assert Mask({})(text) == text


def test_no_string_of_a_report_or_of_its_facts_keeps_a_secret(tmp_path):
    source = """
        import os, threading
        url, done = os.environ["URL"], threading.Event()
        def connect():
            raise ConnectionError(url)
            done.set()
        threading.Thread(target=connect, name=url).start()
        done.wait()
    """
    with Job(tmp_path, source, watch=["--stall-after=1"], env={"URL": "redis://me:hunter2@db/0"}) as job:
        report = job.wait_for_report("stalled")
    looks = unpacked(SavedFacts(**report["facts"]))
    assert "redis://***@db/0" in report["summary"] and "hunter2" not in f"{report}{looks}"
    *_, last = judge_again(looks, stall_after=1, kill_after=1)
    assert [finding["verdict"] for finding in last.findings] == ["stalled"]
