"""Padding sequences to one length. There are no packed sequences."""

from __future__ import annotations

from collections.abc import Sequence

import hangsafe as hs
from hangsafe._base import missing
from hangsafe._base.checks import keywords, option
from hangsafe._tensor.tensor import Tensor

PackedSequence, pack_padded_sequence, pad_packed_sequence = map(
    missing.refusing, ("PackedSequence", "pack_padded_sequence", "pad_packed_sequence")
)


@keywords
def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    option("pad_sequence", "padding_side", padding_side, ("left", "right"))
    longest, rows = max(map(len, sequences)), []
    for each in sequences:
        filling = each.new_full((longest - len(each), *each.shape[1:]), padding_value)
        rows.append(hs.cat([each, filling] if padding_side == "right" else [filling, each]))
    return hs.stack(rows, 0 if batch_first else 1)
