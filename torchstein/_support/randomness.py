"""Random generators, and draws from logits."""

import hashlib
import numbers

import torch
from torch import Generator, Tensor

Rng = int | Generator | None


def make_generator(rng: Rng, purpose: str, device: torch.device | str = "cpu") -> Generator:
    """A private generator on ``device``. Only ``rng=None`` draws on the global one.

    The seed is mixed with ``purpose``, because a test whose copies reused the random numbers
    that made its data would not be exact.

    >>> first, second = make_generator(0, "sample"), make_generator(0, "test")
    >>> first.initial_seed() == second.initial_seed()
    False
    """
    if rng is None or isinstance(rng, Generator):
        seed = draw_seed(rng)
    elif isinstance(rng, numbers.Integral) and not isinstance(rng, bool):
        seed = int(rng)
    else:
        raise ValueError(f"rng must be an int, a torch.Generator or None, not {rng!r}")
    digest = hashlib.blake2b(f"{purpose} {seed}".encode(), digest_size=7).digest()
    return Generator(device).manual_seed(int.from_bytes(digest))


def draw_seed(generator: Generator | None) -> int:
    """A seed of 62 bits, for a compiled kernel or another generator."""
    device = generator.device if generator else "cpu"
    return int(torch.randint(2**62, (), generator=generator, device=device))


def uniform(shape: tuple[int, ...], generator: Generator) -> Tensor:
    """Uniform float32 numbers in [0, 1), on the generator's device."""
    return torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float32)


def categorical(logits: Tensor, generator: Generator) -> Tensor:
    """One state for each vector of logits along the last axis. States at -inf are never drawn."""
    chance = uniform(logits.shape[:-1], generator)
    if logits.shape[-1] == 2:
        return (chance < (logits[..., 1] - logits[..., 0]).sigmoid()).long()
    cumulative = logits.softmax(-1).cumsum(-1)
    return (cumulative[..., :-1] <= chance[..., None] * cumulative[..., -1:]).sum(-1)
