"""Losses."""

from __future__ import annotations

from typing import Any

from hangsafe._base.checks import option
from hangsafe.nn import functional as F
from hangsafe.nn.stateless import Stateless


class _Loss(Stateless):
    reduction: str

    def _keep(self, name: str, value: Any) -> None:
        if name == "reduction":
            option(
                type(self).__name__, name, value, ("mean", "sum", "none", *["batchmean"] * isinstance(self, KLDivLoss))
            )
        if name == "label_smoothing" and not 0 <= value <= 1:
            raise ValueError(f"{type(self).__name__}: got label_smoothing={value!r}, expected 0 to 1")
        super()._keep(name, value)


class CrossEntropyLoss(_Loss, calls=F.cross_entropy, inputs=2): ...


class NLLLoss(_Loss, calls=F.nll_loss, inputs=2): ...


class MSELoss(_Loss, calls=F.mse_loss, inputs=2): ...


class L1Loss(_Loss, calls=F.l1_loss, inputs=2): ...


class SmoothL1Loss(_Loss, calls=F.smooth_l1_loss, inputs=2): ...


class HuberLoss(_Loss, calls=F.huber_loss, inputs=2): ...


class BCELoss(_Loss, calls=F.binary_cross_entropy, inputs=2): ...


class BCEWithLogitsLoss(_Loss, calls=F.binary_cross_entropy_with_logits, inputs=2): ...


class KLDivLoss(_Loss, calls=F.kl_div, inputs=2): ...


class MarginRankingLoss(_Loss, calls=F.margin_ranking_loss, inputs=3): ...


class CosineEmbeddingLoss(_Loss, calls=F.cosine_embedding_loss, inputs=3): ...


class TripletMarginLoss(_Loss, calls=F.triplet_margin_loss, inputs=3): ...


class MultiLabelSoftMarginLoss(_Loss, calls=F.multilabel_soft_margin_loss, inputs=2): ...


class HingeEmbeddingLoss(_Loss, calls=F.hinge_embedding_loss, inputs=2): ...


class CosineSimilarity(Stateless, calls=F.cosine_similarity, inputs=2): ...


class PairwiseDistance(Stateless, calls=F.pairwise_distance, inputs=2): ...
