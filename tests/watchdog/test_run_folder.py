import os
import shutil

from hangsafe_watchdog.evidence.run_folder import LOCK_NAME, RunFolder


def test_only_the_folders_of_dead_watchers_are_swept(tmp_path):
    living, abandoned, unrelated = RunFolder(str(tmp_path)), tmp_path / "run-1-x", tmp_path / "run-results"
    for folder in abandoned, unrelated:
        folder.mkdir()
        (folder / "1-1-1.journal").touch()
    (abandoned / LOCK_NAME).touch()
    for folder in living.path, abandoned, unrelated:
        os.utime(folder, (0, 0))

    RunFolder(str(tmp_path)).close()
    assert set(tmp_path.iterdir()) == {living.path, unrelated}
    assert os.listdir(unrelated) == ["1-1-1.journal"]
    living.close()


def test_a_full_journal_directory_is_passed_over(tmp_path, monkeypatch, capfd):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1 << 20))
    folder = RunFolder(str(tmp_path))
    folder.close()
    assert tmp_path not in folder.path.parents and "under 4 MB free" in capfd.readouterr().err
