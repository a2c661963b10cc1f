import shlex

import pytest

from hangsafe._diagnosis.masking import masked_command, masked_variables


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
    assert masked_command(shlex.split(command), {"MY_SECRET": "from-the-environment"}) == shlex.split(expected)


def test_variables():
    variables = {"HF_TOKEN": "hunter2", "WANDB_API_KEY": "x", "HF_ENDPOINT": "https://me:pw@hub", "NCCL_DEBUG": "INFO"}
    assert masked_variables(variables, variables) == {
        "HF_TOKEN": "***",
        "WANDB_API_KEY": "***",
        "HF_ENDPOINT": "https://***@hub",
        "NCCL_DEBUG": "INFO",
    }
