import os
import random
import shutil
import threading

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import nn
from hangsafe._saving import tensor_file
from tests import jobs
from tests.dist.programs import mpirun


def parts_for(device="cpu", outputs=2):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, outputs)).to(device)
    optimizer = hs.optim.AdamW(model.parameters(), lr=0.1)
    return {
        "best": {},
        "model": model,
        "optimizer": optimizer,
        "scheduler": hs.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, warmup=2),
        "scaler": hs.amp.GradScaler(growth_interval=3),
    }


def train(parts, device, steps):
    @hs.capture
    def step(inputs):
        parts["optimizer"].zero_grad()
        parts["scaler"].scale(parts["model"](inputs + hs.randn_like(inputs)).square().mean()).backward()
        parts["scaler"].step(parts["optimizer"])
        parts["scaler"].update()
        parts["scheduler"].step()

    for _ in range(steps):
        step(hs.tensor(np.random.rand(4, 3) * random.random(), hs.float32, device))
    return [value.tolist() for value in parts["model"].state_dict().values()], parts["scaler"].state_dict()


def test_training_goes_on_during_a_save_and_resumes_exactly(tmp_path, device, monkeypatch):
    may_write, write = threading.Event(), tensor_file.write
    monkeypatch.setattr(tensor_file, "write", lambda *args: may_write.wait(100) and write(*args))
    parts = parts_for(device)
    checkpoints = hs.Checkpoints(tmp_path, **parts)
    assert checkpoints.resume() == 0
    train(parts, device, 4)
    parts["best"]["loss"] = 0.5
    checkpoints.save(4)
    expected = train(parts, device, 4)
    assert checkpoints.latest() is None
    may_write.set()
    checkpoints.wait()

    parts = parts_for(device)
    assert hs.Checkpoints(tmp_path, **parts).resume() == 4
    assert (train(parts, device, 4), parts["best"]) == (expected, {"loss": 0.5})


def test_only_the_newest_are_kept_and_runs_are_not_mixed(tmp_path):
    for name in ("notes.txt", ".step-000000001.safetensors.0123abcd.partial"):
        (tmp_path / name).touch()
    checkpoints = hs.Checkpoints(tmp_path, keep=2, notes={})
    for step in (8, 9, 10):
        checkpoints.save(step)
    with pytest.raises(ValueError, match="already holds step 10"):
        checkpoints.save(3)
    with pytest.raises(FileExistsError, match=r"call resume\(\) first"):
        hs.Checkpoints(tmp_path, notes={}).save(11)
    assert sorted(os.listdir(tmp_path)) == ["notes.txt", "step-000000009.safetensors", "step-000000010.safetensors"]


def test_a_failed_save_raises_once(tmp_path):
    checkpoints = hs.Checkpoints(tmp_path, notes={})
    checkpoints.save(1)
    (tmp_path / "step-000000002.safetensors").mkdir()
    checkpoints.save(2)
    with pytest.raises(ValueError, match="not a regular file"):
        checkpoints.save(3)
    checkpoints.save(3)
    assert checkpoints.resume() == 3


def test_a_checkpoint_that_does_not_fit_or_is_cut_changes_nothing(tmp_path):
    checkpoints = hs.Checkpoints(tmp_path, **{**parts_for(), "best": {"loss": 1}})
    checkpoints.save(1)
    checkpoints.wait()
    parts = parts_for(outputs=5)
    with pytest.raises(ValueError, match=r"(?s)model does not fit.*'3.weight': got shape \(2, 4\), expected \(5, 4\)"):
        hs.Checkpoints(tmp_path, **parts).resume()
    assert parts["best"] == {}
    os.truncate(checkpoints.latest(), checkpoints.latest().stat().st_size - 1)
    with pytest.raises(ValueError, match="step-000000001.safetensors: it is truncated at byte"):
        checkpoints.resume()


HANGS_TWICE = """
    import os, random
    import numpy as np
    import hangsafe as hs
    from hangsafe import nn

    class Noisy:
        def __len__(self):
            return 24

        def __getitem__(self, index):
            return np.float32(np.random.rand(2, 4, 4) + random.random() + index % 3), index % 3

    hs.manual_seed(0)
    loader = hs.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=2)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 3))
    optimizer = hs.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = hs.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    flip = hs.data.transforms.RandomHorizontalFlip()
    checkpoints = hs.Checkpoints("saved", model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    step = started_at = checkpoints.resume()
    for epoch in range(loader.epoch, 3):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(flip(images)), labels).backward()
            optimizer.step()
            step += 1
            if step % 4 == 0:
                checkpoints.save(step)
            # The first restart is in the middle of an epoch, and the second at the very end of one.
            if "HANG" in os.environ and (started_at, step) in [(0, 10), (8, 14)]:
                checkpoints.wait()
                var, lock = hs.engine.Var(), hs.engine.Lock("stats")
                with lock:
                    hs.engine.push(lock.acquire, writes=[var])
                    var.wait()
        scheduler.step()
    hs.save(model.state_dict(), "final.safetensors")
"""


def test_a_job_that_hangs_and_restarts_ends_with_the_same_bits(tmp_path):
    plain = jobs.run(tmp_path / "plain", HANGS_TWICE)
    watch = ["--on-hang=kill", "--restarts=2"]
    hung = jobs.run(tmp_path / "hung", HANGS_TWICE, watch=watch, env={"HANG": "1"}, timeout=110)
    assert (plain.returncode, hung.returncode) == (0, 0), plain.stderr + hung.stderr
    assert "step-000000008" in hung.stderr and "step-000000012" in hung.stderr
    assert (plain.folder / "final.safetensors").read_bytes() == (hung.folder / "final.safetensors").read_bytes()


KILLED_WHILE_SAVING = """
    import os, random, signal, time
    import hangsafe as hs

    def resumed():
        state = {}
        checkpoints = hs.Checkpoints("saved", keep=1, state=state)
        return checkpoints, state, checkpoints.resume()

    def save_for_ever(pipe):
        checkpoints, state, step = resumed()
        while True:
            step += 1
            state["values"] = [hs.full((20000,), step) for _ in range(8)]
            checkpoints.save(step)
            checkpoints.wait()
            os.write(pipe, b"%d " % step)

    random.seed(0)
    delays, interrupted = [random.uniform(0, 0.01) for _ in range(100)], 0
    hs.full((1,), 1), resumed()
    for delay in delays:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            save_for_ever(writing)
        os.close(writing)
        with open(reading, "rb", buffering=0) as pipe:
            finished = pipe.read(1)
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            finished += pipe.readall()
        interrupted += any(name.endswith(".partial") for name in os.listdir("saved"))
        _, state, step = resumed()
        assert step >= int(finished.split()[-1])
        assert len(state["values"]) == 8 and all((values == step).all() for values in state["values"])
    print(interrupted)
"""


def test_sigkill_at_100_moments_never_loses_the_last_checkpoint(tmp_path):
    job = jobs.run(tmp_path, KILLED_WHILE_SAVING, timeout=110)
    assert job.returncode == 0, job.stderr
    assert int(job.stdout) > 0, "no kill came in the middle of a write"


def test_ranks_shard_the_data_and_resume_their_own_random_state(tmp_path):
    source = """
        import hangsafe as hs

        hs.dist.init()
        hs.manual_seed(hs.dist.get_rank())
        loader, mean = hs.data.DataLoader(range(8), 2, shuffle=True), hs.metrics.Mean()
        for batch in loader:
            mean.update(2**batch)
        assert mean.compute(all_ranks=True) == 255 / 8
        checkpoints = hs.Checkpoints("saved", loader=loader)
        checkpoints.save(4)
        checkpoints.wait()
        hs.dist.barrier()
        expected = hs.rand(3).tolist()
        assert (checkpoints.resume(), hs.rand(3).tolist()) == (4, expected)
    """
    job = jobs.run(tmp_path, source, prefix=mpirun(2))
    assert job.returncode == 0, job.stderr
    assert sorted(os.listdir(tmp_path / "saved")) == ["step-000000004.rank-1.safetensors", "step-000000004.safetensors"]


@pytest.mark.parametrize("name", ["model", "optimizer", "scheduler"])
def test_a_state_dict_is_refused_as_a_part(tmp_path, name):
    with pytest.raises(TypeError, match=f"{name} is a state dict"):
        hs.Checkpoints(tmp_path, **{name: parts_for()[name].state_dict()})


@pytest.mark.parametrize(("ending", "status"), [("", 1), ("try:\n    saved.wait()\nexcept ValueError:\n    pass", 0)])
def test_a_failed_last_save_fails_the_job_unless_it_was_told(tmp_path, ending, status):
    source = "import atexit, os, hangsafe as hs\natexit.register(print, 'cleaned up')\n"
    source += "saved = hs.Checkpoints('saved', notes={})\nsaved.save(1)\n"
    source += "os.mkdir('saved/step-000000002.safetensors')\nsaved.save(2)\n"
    job = jobs.run(tmp_path, source + ending)
    assert (job.returncode, job.stdout) == (status, "cleaned up\n")
    assert ("step-000000002.safetensors could not be written" in job.stderr) == bool(status)


def test_a_second_writer_is_refused_while_the_first_lives(tmp_path):
    source = "import sys, hangsafe as hs\nsaved = hs.Checkpoints('saved', notes={})\n"
    source += "saved.save(1)\nsaved.wait()\nprint('saved')\nsys.stdin.read()"
    second = hs.Checkpoints(tmp_path / "saved", notes={})
    with jobs.Job(tmp_path, source) as job:
        job.wait_for("saved")
        assert second.resume() == 1
        with pytest.raises(FileExistsError, match="another process is saving"):
            second.save(2)
    second.save(2)
    second.wait()
    shutil.copy(second.latest(), tmp_path / "saved/step-000000003.safetensors")  # as from another host
    with pytest.raises(FileExistsError, match="which this job did not write"):
        second.save(4)


def test_a_run_of_version_0_1_keeps_the_order_of_its_loaders(tmp_path):
    def order(**seed):
        return next(iter(hs.data.DataLoader(range(50), 50, True, **seed))).tolist()

    checkpoints = hs.Checkpoints(tmp_path, notes={})
    checkpoints.save(1)
    checkpoints.wait()
    expected = order()
    checkpoints.resume()
    assert order() == expected != order(seed=0)
    state = hs.load(checkpoints.latest())
    del state["_checkpoint"]["random"]["loaders"]
    hs.save(state, checkpoints.latest())
    checkpoints.resume()
    assert order() == order() == order(seed=0)
