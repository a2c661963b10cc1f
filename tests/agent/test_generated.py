"""A few of the generator's programs. benchmarks/soundness.py runs thousands."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.agent import generator


@pytest.mark.parametrize("planted, count", [(False, 30), (True, 8)], ids=["programs that end", "planted cycles"])
def test_generated(tmp_path, planted, count):
    with ThreadPoolExecutor(3) as pool:
        faults = pool.map(lambda seed: generator.fault(tmp_path / str(seed), seed, planted), range(count))
    assert {seed: fault for seed, fault in enumerate(faults) if fault} == {}
