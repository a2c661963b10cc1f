import subprocess
import sys

import pytest

from hangsafe._base import settings


def test_defaults():
    found = settings.load({"XDG_CACHE_HOME": "/cache", "HANGSAFE_ENGINE": ""})
    assert (found.engine, found.stall_after, found.on_hang, found.kill_after) == ("threaded", 30, "raise", 600)
    assert found.fusion and found.capture and found.tuning and found.markers and found.tf32
    assert found.cache_dir == "/cache/hangsafe"


def test_values_are_typed():
    found = settings.load({"HANGSAFE_FUSION": "Off", "HANGSAFE_WORKERS": "3", "HANGSAFE_STALL_AFTER": " 0.5"})
    assert (found.fusion, found.workers, found.stall_after) == (False, 3, 0.5)


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("HANGSAFE_ENGINE", "niave", "HANGSAFE_ENGINE is 'niave'.*did you mean 'naive'"),
        ("HANGSAFE_STALL_AFTER", "nan", "seconds above 0"),
        ("HANGSAFE_WORKERS", "0", "from 1 to 256"),
        ("HANGSAFE_LISTEN", "localhost", "HOST:PORT"),
    ],
)
def test_bad_input_is_named(variable, text, message):
    with pytest.raises(ValueError, match=message):
        settings.load({variable: text})


def test_current_is_cached_and_read_only():
    assert settings.current() is settings.current()
    with pytest.raises(AttributeError, match="HANGSAFE_FUSION"):
        settings.current().fusion = False


def test_recording_loads_no_numpy_and_importing_starts_nothing():
    code = "import sys; from hangsafe import _native, runtime; assert not _native.started(); runtime.count_step()"
    subprocess.run([sys.executable, "-c", code + "; assert 'numpy' not in sys.modules"], check=True, timeout=60)
