"""Did this very model produce these independent rows? The test is exact at any sample size."""

from torch import Generator, Tensor

from torchstein.goodness.conclusion import conclude_exactly
from torchstein.goodness.tally import Accumulator, shape_for
from torchstein.model import Model
from torchstein.results.types import Result

N_RESAMPLES = 999


def given_test(
    model: Model, codes: Tensor, n_resamples: int | None, generator: Generator
) -> Result:
    """The default portfolio on complete, independent rows."""
    n_resamples = n_resamples or N_RESAMPLES
    sums = Accumulator(model, *shape_for(model, len(codes), n_resamples))
    sums.update(codes, generator)
    return conclude_exactly(sums, codes, n_resamples, generator)
