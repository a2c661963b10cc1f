"""The ops that PyTorch also offers under `special`."""

from typing import TYPE_CHECKING

from hangsafe import erf, erfc, erfinv, exp2, expm1, log1p, log_softmax, logit, logsumexp, sinc, softmax, xlogy
from hangsafe import sigmoid as expit
from hangsafe._base import missing

__all__ = [
    "erf",
    "erfc",
    "erfinv",
    "exp2",
    "expit",
    "expm1",
    "log1p",
    "log_softmax",
    "logit",
    "logsumexp",
    "sinc",
    "softmax",
    "xlogy",
]

if not TYPE_CHECKING:  # so that a type checker still reports unknown names
    __getattr__ = missing.getattr_for(__name__)
