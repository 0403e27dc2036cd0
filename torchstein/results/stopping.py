"""When to stop training, and which checkpoint to keep."""

import math
from typing import Any

from torchstein._support.checks import check_count
from torchstein.results.types import Result

#: A smaller gain, in nats a row, is no reason to go on training.
LEAST_GAIN = 0.01


class StoppingRule:
    """Stop once ``patience`` checks in a row have not improved on the best by more than its error.

    The rule follows the log-likelihood if the first result has one, as those of a ``Monitor`` do
    for all but large models, and otherwise the effect size. Gains are measured from the last check
    that counted as one, so slow progress adds up. The rule never looks at a p-value, which loses
    its level when the same rows are tested again and again.

    Args:
        patience: How many checks in a row may fail to improve.

    >>> import torchstein as ts
    >>> rows = ts.sample(ts.Ising.lattice((4, 4), coupling=0.3), 2000, rng=0)
    >>> models = [ts.Ising.lattice((4, 4), coupling=j) for j in (0.0, 0.2, 0.3, 0.3, 0.3)]
    >>> rule = StoppingRule(patience=2)
    >>> [rule.should_stop(ts.gof_test(model, rows, rng=0)) for model in models]
    [False, False, False, False, True]
    """

    def __init__(self, *, patience: int = 10) -> None:
        self.patience = check_count(patience, "patience")
        self.best_effect, self.best_likelihood, self.n_stalled = math.inf, -math.inf, 0

    @property
    def improved(self) -> bool:
        """Whether the latest check improved, which makes it the time to save the model."""
        started = self.best_effect < math.inf or self.best_likelihood > -math.inf
        return started and self.n_stalled == 0

    def should_stop(self, result: Result) -> bool:
        """Record one more check, and say whether to stop."""
        self.n_stalled = 0 if self._improves(result) else self.n_stalled + 1
        return self.n_stalled >= self.patience

    def _improves(self, result: Result) -> bool:
        if result.log_likelihood is not None and self.best_effect == math.inf:
            margin = max(LEAST_GAIN, result.likelihood_error or 0)
            if better := result.log_likelihood > self.best_likelihood + margin:
                self.best_likelihood = result.log_likelihood
            return better
        if self.best_likelihood > -math.inf:
            # A model whose likelihood can no longer be found has not been shown to be better.
            return False
        if result.effect_size is None or result.effect_error is None:
            raise ValueError(
                "this result has no effect size to follow; it takes a test of the model itself, "
                "with refit=False or by Monitor, on at least three rows"
            )
        if better := result.effect_size < self.best_effect - result.effect_error:
            self.best_effect = result.effect_size
        return better

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs for the rule to go on where it was."""
        return {key: getattr(self, key) for key in ("best_effect", "best_likelihood", "n_stalled")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from ``state_dict()``."""
        self.best_effect, self.n_stalled = state["best_effect"], state["n_stalled"]
        self.best_likelihood = state.get("best_likelihood", -math.inf)
