"""What the tests and their ranks share: a model, its training on one large batch, and launchers."""

import copy
import functools
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe.nn import functional as F

ROOT = Path(__file__).resolve().parents[2]
SIMULATED = "TEST_GPU_IS_SIMULATED"


class Net(nn.Module):
    def __init__(self, norm=True):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(8) if norm else nn.Identity()
        self.conv = nn.Conv2d(8, 8, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(8, momentum=None) if norm else nn.Identity()
        self.never_used = nn.Linear(2, 2)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8) if norm else nn.ReLU(), nn.Linear(8, 5))

    def forward(self, x):
        x = F.relu(self.bn1(self.stem(x)))
        x = F.relu(self.bn2(self.conv(x)) + x)
        return self.head(x.mean((2, 3)))


def batches(size, device, steps=3):
    random = np.random.default_rng(0)
    for _ in range(steps):
        images = random.normal(2, 3, (size, 3, 6, 6)).astype(np.float32)
        yield hs.tensor(images, device=device), hs.tensor(random.integers(0, 5, size), device=device)


def train(model, data, weight=1.0, capture=False):
    """With the loss summed and then weighted, so that parts of a batch may differ in size."""
    optimizer = optim.SGD(model.parameters(), lr=0.005, momentum=0.9)

    def step(images, labels):
        optimizer.zero_grad()
        (F.cross_entropy(model(images), labels, reduction="sum") * weight).backward()
        optimizer.step()

    step = hs.capture(step) if capture else step
    for images, labels in data:
        step(images, labels)


def pair(device, norm=True):
    """A model, and a copy of it with SyncBatchNorm."""
    hs.manual_seed(0)
    whole = Net(norm).to(device)
    return whole, nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))


def assert_same_state(got, expected, tolerance=2e-4):
    assert list(got.state_dict()) == list(expected.state_dict())
    for name, value in expected.state_dict().items():
        np.testing.assert_allclose(got.state_dict()[name].numpy(), value.numpy(), tolerance, tolerance, err_msg=name)


@functools.cache
def _launcher():
    program = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert program, "these tests need mpiexec: pip install mpich"
    version = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60).stdout
    is_hydra = "HYDRA" in version
    return [program] if is_hydra else [program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def mpirun(ranks):
    return [*_launcher(), "-n", str(ranks)]


def rank_variables(**more):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])), **more}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_simulated():
    return SIMULATED in os.environ


def share_one_gpu():
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    from hangsafe._base.launchers import rank_and_size

    rank, _ = rank_and_size(os.environ)
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_DEBUG="WARN")
