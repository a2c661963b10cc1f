import gzip
import json
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hangsafe as hs
from tests.test_transformers import small_gpt

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(script, *args, prefix=()):
    command = [*prefix, sys.executable, EXAMPLES / script, *args]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280)


@pytest.mark.timeout(300)
def test_digits_reaches_97_percent(device):
    result = run("digits.py", "--device", device)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) >= 97


@pytest.mark.timeout(300)
def test_the_hang_is_reported_with_its_line(tmp_path):
    watchdog = [sys.executable, "-m", "hangsafe_watchdog", "run", "--report-dir", tmp_path, "--"]
    result = run("stuck_var.py", prefix=watchdog)
    assert result.returncode == 0, result.stderr
    assert "DeadlockError" in result.stdout
    (report,) = (json.loads(path.read_text()) for path in tmp_path.glob("*.json"))
    assert report["verdict"] == "deadlock"
    lines = (EXAMPLES / "stuck_var.py").read_text().splitlines()
    assert any("the bug" in lines[site["line"] - 1] for site in report["cause"]["sites"])


@pytest.fixture
def dataset(tmp_path):
    """Dark images of class 0 and bright ones of class 1, in Fashion-MNIST's files. Only some are gzipped."""
    labels = np.arange(44, dtype=np.uint8) % 2
    images = np.random.default_rng(0).integers(0, 50, (44, 28, 28), np.uint8) + 200 * labels[:, None, None]
    for name, values in (("images-idx3-ubyte", images), ("labels-idx1-ubyte", labels)):
        data = struct.pack(f">xxBB{values.ndim}I", 8, values.ndim, *values.shape) + values.tobytes()
        (tmp_path / f"train-{name}.gz").write_bytes(gzip.compress(data))
        (tmp_path / f"t10k-{name}").write_bytes(data)
    return tmp_path


@pytest.mark.timeout(300)
def test_fashion_mnist_learns(dataset, device):
    result = run("fashion_mnist.py", dataset, "--device", device, "--width=8", "--batch=12", "--epochs=8", "--lr=0.02")
    assert result.returncode == 0, result.stderr
    assert "test accuracy: 100.00%" in result.stdout


def test_fashion_mnist_names_a_damaged_file(dataset):
    path = dataset / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:100])
    result = run("fashion_mnist.py", dataset, "--device", "cpu")
    assert result.returncode == 1
    assert result.stderr.startswith(f"cannot read {path}")


@pytest.mark.timeout(300)
def test_resnet110_resumes(dataset, device, tmp_path):
    options = ["--device", device, "--batch=24", "--checkpoints", tmp_path / "saved"]
    first, second = (run("cifar10_resnet110.py", dataset, f"--epochs={epochs}", *options) for epochs in (1, 2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert re.findall(r"epoch (\d): test accuracy", first.stdout + second.stdout) == ["1", "2"]


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("script", "folders", "result"),
    [
        ("imagenet_resnet50.py", ["train/a", "train/b", "val/a", "val/b"], "top-5 100.00%"),
        ("pspnet.py", ["images/train", "images/val", "masks/train", "masks/val"], "mean IoU"),
    ],
    ids=["resnet50", "pspnet"],
)
def test_large_models_train_from_folders(script, folders, result, device, tmp_path):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
        for number in range(2):
            Image.new("L", (20, 24), number).save(tmp_path / folder / f"{number}.png")
    epochs = 1 if device == "cpu" else 4  # enough for a GPU to capture and replay
    job = run(script, tmp_path, "--device", device, f"--epochs={epochs}", "--batch=2", "--size=16", "--workers=1")
    assert job.returncode == 0, job.stderr
    assert result in job.stdout


@pytest.mark.timeout(300)
def test_pspnet_refuses_a_backbone_that_fills_nothing(tmp_path):
    hs.save({"module.conv1.weight": hs.zeros(1)}, tmp_path / "weights")
    job = run("pspnet.py", "--device=cpu", "--batch=2", "--size=16", "--epochs=1", "--backbone", tmp_path / "weights")
    assert job.returncode == 2
    assert "module.conv1.weight" in job.stderr


@pytest.fixture
def gpt_options(tmp_path):
    """A small model whose tokens are words, and a text that counts up and starts again."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    small_gpt(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(50)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text("0 1 2 3 4 5 6\r\n" * 20, encoding="utf-8-sig")
    return [tmp_path / "text", "--model", tmp_path, *"--steps=60 --batch=4 --context=16 --lr=0.01 --prompt=5".split()]


def losses(result):
    assert result.returncode == 0, result.stderr
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", result.stdout)}


def test_gpt_learns_a_text_and_resumes(gpt_options, device, tmp_path):
    options = [*gpt_options, "--device", device, "--checkpoints", tmp_path / "run", "--save-every=30"]
    whole = run("gpt.py", *options)
    assert losses(whole)[60] < 0.2
    assert whole.stdout.splitlines()[-1].count("1 2 3 4") > 5
    max((tmp_path / "run").glob("step-*")).unlink()
    later = {step: loss for step, loss in losses(whole).items() if step > 30}
    assert losses(run("gpt.py", *options)) == pytest.approx(later, rel=0.02 * (device == "cuda"))


def test_gpt_goes_the_same_way_on_two_ranks(gpt_options):
    options = [*gpt_options, "--device=cpu", "--dropout=0", "--steps=20", "--sample=0"]
    alone = losses(run("gpt.py", *options))
    assert losses(run("gpt.py", *options, prefix=["mpiexec", "-n", "2"])) == pytest.approx(alone, abs=2e-3)
    assert len(alone) == 2
