"""A user's own drive, with what it takes and returns checked."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchstein.data.covariates import Covariates
from torchstein.model import Model


class OwnDrive(nn.Module):
    """``function``, from covariates to (m, d, 1) log odds or (m, d, q) logits."""

    _anchor: Tensor

    def __init__(self, function: Callable[[Tensor], Tensor], base: Model) -> None:
        super().__init__()
        self.function, self.shape = function, (base.n_sites, base.n_states)
        anchor = torch.empty(0, dtype=base.dtype, device=base.device)
        self.register_buffer("_anchor", anchor, persistent=False)

    def design(self, covariates: Covariates) -> tuple[Tensor]:
        """What ``forward`` takes, in the type of the function's parameters."""
        return (covariates.indicators().to(next(self.parameters(), self._anchor).dtype),)

    def forward(self, inputs: Tensor) -> Tensor:
        """The function's values, if they are finite and of the right shape."""
        try:
            values = torch.as_tensor(self.function(inputs))
        except RuntimeError as error:
            raise ValueError(
                f"the drive failed on covariates of shape {tuple(inputs.shape)}, in which a label "
                f"has an indicator for each level: {error}"
            ) from error
        full, binary = (len(inputs), *self.shape), self.shape[1] == 2
        if values.shape != full and not (binary and values.shape == full[:2]):
            odds = f", or log odds of shape {full[:2]}" * binary
            raise ValueError(
                f"the drive must return logits of shape {full}{odds}, not {tuple(values.shape)}"
            )
        if not values.isfinite().all():
            raise ValueError("the drive returned NaN or infinity; hard zeros belong in the base")
        values = values.to(self._anchor)
        if values.ndim == 2:
            return values[..., None]
        return values[..., 1:] - values[..., :1] if binary else values

    def penalised(self) -> list[nn.Parameter]:
        """Its weights, and not its biases."""
        return [value for value in self.parameters() if value.requires_grad and value.ndim > 1]
