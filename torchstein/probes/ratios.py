"""A family's own log-likelihood ratios, of other laws to the model."""

from torch import Tensor
from torch.nn.functional import embedding_bag

from torchstein.probes.whole_row import Summaries

#: The kind of ``Model.summaries`` that holds them.
RATIO = "ratio"


class Ratios(Summaries):
    """Their mixture is the best test against those laws, and knows which way each would err.

    A square would waste evidence on skewed counts, such as that of a tail that is never seen.
    """

    skewed = True

    def own_norm(self, sums: Tensor, slots: Tensor) -> Tensor:
        return embedding_bag(slots, sums.flatten(1).T.contiguous(), mode="sum").logsumexp(1)
