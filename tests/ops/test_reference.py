"""The helper must notice each kind of fault, or the other tests here prove nothing."""

import numpy as np
import pytest

from tests.reference import Input, cases, check, given


def double(m, x):
    return x * 2


@cases(
    {
        "value": (lambda m, x: x * 2.001, r"output 0 \[3, 5\] has \d+/15 wrong"),
        "nan": (lambda m, x: x * np.nan, "15 NaN"),
        "shape": (lambda m, x: (x * 2)[None], r"is float32\[1, 3, 5\], expected float32\[3, 5\]"),
        "type": (lambda m, x: x.double() * 2, "is float64"),
        "gradient": (lambda m, x: x + x.detach(), r"float32: gradient 0 \[3, 5\] has 15/15 wrong"),
        "no-gradient": (lambda m, x: x.detach() * 2, "requires_grad=False"),
        "changed-input": (lambda m, x: x.detach().mul_(2), "input 0 afterwards"),
        "exception": (lambda m, x: x[9], "IndexError"),
    }
)
def test_faults_are_named(case):
    faulty, message = case
    with pytest.raises(pytest.fail.Exception, match=message):
        check("cpu", faulty, Input((3, 5), layout="offset"), reference=double, dtypes=["float32"])


def test_a_number_is_not_infinity():
    with pytest.raises(pytest.fail.Exception, match="1/2 wrong"):
        check("cpu", lambda m, x: x.clamp(max=9), given([1, np.inf]), reference=lambda m, x: x, grad=False)
