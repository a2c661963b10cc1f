import io
import math
import re

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score

import hangsafe as hs
from hangsafe.metrics import Accuracy, Mean, MeanIoU


def test_metrics_add_up_inside_a_captured_step(device):
    random = np.random.default_rng(0)
    scores = random.normal(size=(5, 3, 6, 4, 4)).astype(np.float32)
    scores[:, :, 5] = -9  # a class that never occurs
    labels = random.choice([0, 1, 2, 3, 4, 255], (5, 3, 4, 4))
    mean, top1, top3, iou = Mean(), Accuracy(ignore_index=255), Accuracy(3, 255), MeanIoU(6)

    @hs.capture
    def step(scores, labels):
        mean.update(scores)
        for metric in (top1, top3, iou):
            metric.update(scores, labels)

    for _ in range(2):
        for metric in (mean, top1, top3, iou):
            metric.reset()
            assert math.isnan(metric.compute())
        for batch in zip(scores, labels, strict=True):
            step(*[hs.tensor(values, device=device) for values in batch])

    kept = labels != 255
    best = torch.tensor(np.moveaxis(scores, 2, -1)[kept]).topk(3).indices.numpy()
    assert mean.compute() == pytest.approx(scores.mean(dtype=float))
    assert top1.compute() == (best[:, 0] == labels[kept]).mean()
    assert top3.compute() == (best == labels[kept][:, None]).any(1).mean()
    assert iou.compute() == pytest.approx(jaccard_score(labels[kept], best[:, 0], average="macro"))
    assert math.isnan(iou.per_class()[5])


@pytest.mark.parametrize(("score", "expected"), [(0.0, 0.5), (math.nan, 0.0)])
def test_a_broken_model_does_not_look_accurate(score, expected):
    accuracy = Accuracy(top_k=2)
    accuracy.update(hs.full((4, 4), score), hs.arange(4))
    assert accuracy.compute() == expected


@pytest.mark.parametrize("metric", [Accuracy(), MeanIoU(3)])
def test_a_label_that_is_no_class_is_an_error(metric):
    metric.update(hs.zeros(3, 3), hs.tensor([0, 3, -1]))
    with pytest.raises(ValueError, match="2 labels were neither"):
        metric.compute()


class Stderr(io.StringIO):
    is_terminal = False

    def isatty(self):
        return self.is_terminal


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_the_rate_and_seldom_reads_a_metric(is_terminal, monkeypatch):
    stderr, reads, loss = Stderr(), [], Mean()
    stderr.is_terminal = is_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr(loss, "compute", lambda: reads.append(1) or Mean.compute(loss))
    for batch in hs.progress(hs.data.DataLoader(range(400), 2), "epoch 1", loss=loss):
        loss.update(batch)
    assert re.search(r"epoch 1: .*200/200 \[.*, [\d,.]+ samples/s, loss 199.5\]", stderr.getvalue())
    assert ("\r" in stderr.getvalue()) == is_terminal
    assert len(reads) < 50


def test_arrays_and_tqdms_keyword_are_explained():
    with pytest.raises(TypeError, match="Accuracy.update: got ndarray"):
        hs.metrics.Accuracy().update(hs.zeros(2, 2), np.zeros(2, int))
    with pytest.raises(TypeError, match="description="):
        hs.progress([], desc="epoch 1")
