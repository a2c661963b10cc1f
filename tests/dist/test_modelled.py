"""The workloads of three public hang reports finish on the ordinary API. repro/modelled has their hazards."""

import math
import re

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe.nn import functional as F
from tests import jobs
from tests.dist.programs import mpirun, rank_variables

ON_A_REAL_GPU = [pytest.mark.gpu, pytest.mark.hardware, pytest.mark.timeout(300)]


@pytest.mark.parametrize("device, size, steps", [("cpu", 4, 1), pytest.param("cuda", 48, 200, marks=ON_A_REAL_GPU)])
def test_pspnet_with_dropout_and_sync_batch_norm_on_four_threads(device, size, steps):
    """Modelled on apache/mxnet 19056."""
    hs.manual_seed(0)
    net = nn.SyncBatchNorm.convert_sync_batchnorm(hs.models.pspnet(num_classes=4, zero_init_residual=True))
    model = nn.DataParallel(net.to(device), [device] * 4)
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    coarse = hs.randn(4 if device == "cpu" else 8, 3, 2, 2, device=device)
    images = F.interpolate(coarse, size=(size, size))
    labels = (images[:, 0] > 0).long() + 2 * (images[:, 1] > 0).long()
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        with hs.autocast("cuda", dtype=hs.bfloat16):
            main, auxiliary = model(images)
            loss = F.cross_entropy(main, labels) + 0.4 * F.cross_entropy(auxiliary, labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(np.round(losses[::10], 3))
    assert all(map(math.isfinite, losses))
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert net.bn1.num_batches_tracked.item() == steps
    assert steps == 1 or losses[-1] < losses[0] / 4


@pytest.mark.parametrize("engine", ["threaded", "naive"])
def test_epochs_of_training_and_validation_on_four_replicas(tmp_path, engine):
    """Modelled on apache/mxnet 10123. ResNet-110 passes the first epoch's end, and a small net many more."""
    source = """
        import hangsafe as hs
        from hangsafe import nn, optim
        from hangsafe.data import Arrays, DataLoader
        from tests.dist.programs import Net

        hs.manual_seed(0)
        labels = hs.arange(12) % 2
        images = hs.randn(12, 3, 8, 8) + 3 * labels.view(12, 1, 1, 1)
        training = DataLoader(Arrays(images.numpy(), labels.numpy()), batch_size=8, shuffle=True, num_workers=1)
        validation = DataLoader(Arrays(images[:6].numpy(), labels[:6].numpy()), batch_size=8, num_workers=1)
        accuracy = hs.metrics.Accuracy()

        for net, epochs in ((hs.models.resnet110(), 2), (Net(norm=False), 20)):
            model = nn.DataParallel(net, ["cpu"] * 4)
            optimizer = optim.SGD(model.parameters(), lr=0.05)
            for epoch in range(epochs):
                for loader in (training, validation):
                    model.train(loader is training)
                    accuracy.reset()
                    for x, y in loader:
                        with hs.set_grad_enabled(loader is training):
                            logits = model(x)
                        if loader is training:
                            optimizer.zero_grad()
                            nn.functional.cross_entropy(logits, y).backward()
                            optimizer.step()
                        accuracy.update(logits, y)
                    assert 0 <= accuracy.compute() <= 1
                print("epoch", epoch)
    """
    job = jobs.run(tmp_path, source, env=rank_variables(HANGSAFE_ENGINE=engine), timeout=110)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("epoch") == 22 and not job.reports


BUILDS_RESNET50 = """
    import hangsafe as hs
    from hangsafe import dist, nn, optim

    dist.init()
    options = {options}
    model = nn.parallel.DistributedDataParallel(hs.models.resnet50(num_classes=4, **options))
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    nn.functional.cross_entropy(model(hs.randn(2, 3, 16, 16)), hs.arange(2)).backward()
    optimizer.step()
    print("trained")
"""


def test_resnet50_under_mpirun(tmp_path):
    """Modelled on apache/mxnet 14047."""
    job = jobs.run(tmp_path, BUILDS_RESNET50.format(options="{}"), prefix=mpirun(2), timeout=110)
    assert (job.returncode, job.stdout.count("trained")) == (0, 2), job.stderr


def test_an_unknown_argument_on_one_rank_ends_the_job_and_is_named(tmp_path):
    """Modelled on apache/mxnet 14047."""
    source = BUILDS_RESNET50.format(options='{"in_chanels": 3} if dist.get_rank() == 1 else {}')
    job = jobs.run(tmp_path, source, prefix=mpirun(2))
    assert job.returncode != 0 and "trained" not in job.stdout
    assert re.search("TypeError: resnet50.*'in_chanels'", job.stderr), job.stderr
