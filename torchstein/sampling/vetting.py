"""Mistakes in a model that would otherwise give an answer, and a wrong one."""

import math

import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.randomness import make_generator, uniform
from torchstein.model import LAW, Model, has_joint

TRIAL_ROWS = 16
#: The most sites whose pairs are tried, in an ordinary model and in a costly one.
TRIAL_SITES, COSTLY_SITES = 128, 6
#: Far above the rounding of a conditional probability or log odds, even where energies are large.
TOLERANCE = 0.01
#: Code often clamps log odds beyond this, which changes no law that data could show.
LARGEST_ODDS = 8


def vet(model: Model, *, trial: bool = True) -> None:
    """Refuse diverged parameters, and by a ``trial`` a user's hooks that describe no one law."""
    for name, value in checked_model(model).named_parameters():
        if value.numel() and not value.detach().max() < torch.inf:
            raise ValueError(f"the model's {name} holds NaN or +inf: training has diverged")
    law = [getattr(model, name) for name in LAW]
    if model.typical() is not model:
        if not all(map(_is_ours, law)):
            raise ValueError(
                f"{type(model).__name__} overrides the law of a model with covariates; "
                "change its base or its drive instead"
            )
        return
    ours = all(map(_is_ours, [type(model), *law]))
    if trial and not ours and has_joint(model) and model.exchangeable():
        generator = make_generator(0, "trial rows", model.device)
        with torch.no_grad():
            _try_site(model, generator)
            _try_pairs(model, generator)


def _is_ours(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith("torchstein.")


def checked_model(model: object) -> Model:
    """``model``, if it is one."""
    if isinstance(model, Model):
        return model
    hint = "; fit the family first, with fit(family, data)" if isinstance(model, type) else ""
    hint = "; wrap a network in EnergyModel" if isinstance(model, torch.nn.Module) else hint
    raise ValueError(f"model must be a torchstein Model, not {type(model).__name__}{hint}")


def _try_site(model: Model, generator: Generator) -> None:
    name, size = f"{type(model).__name__}.logits", min(model.cardinalities)
    site = model.cardinalities.index(size)
    sites = torch.tensor([site], device=model.device)
    codes = Model.initial_codes(model, TRIAL_ROWS, generator)
    changed = codes[: TRIAL_ROWS // 2].clone()
    changed[:, site] = (changed[:, site] + 1) % size
    logits, shape = model.logits(codes, sites), (TRIAL_ROWS, 1, model.n_states)
    if (found := tuple(getattr(logits, "shape", ()))) != shape:
        raise ValueError(
            f"{name} must return a tensor of shape (rows, len(sites), states), "
            f"which for {TRIAL_ROWS} rows and one site is {shape}, not {found}"
        )
    chances = logits.softmax(-1)
    if (chances[..., size:] > 0).any():
        raise ValueError(
            f"{name} must be -inf beyond the {size} states of site {model.names[site]!r}"
        )
    moved = chances[: len(changed)] - model.logits(changed, sites).softmax(-1)
    if (moved.abs() > TOLERANCE).any():
        raise _own_code(model, site)


def _try_pairs(model: Model, generator: Generator) -> None:
    """In a joint law, changing site i moves the odds of a change at j as j moves those at i."""
    name, sites = type(model).__name__, _trial_sites(model, generator)
    sizes = torch.tensor(model.cardinalities, device=model.device)[sites]
    apart = _said_apart(model, sites)
    for row in model.initial_codes(2 if model.costly else 4, generator).long():
        old = row[sites]
        new = (old + 1 + (uniform(old.shape, generator) * (sizes - 1)).long()) % sizes
        # The row, and then the row with each site changed in turn.
        rows = torch.cat(
            [row[None], row.repeat(len(sites), 1).scatter(1, sites[:, None], new[:, None])]
        )
        logits = model.logits(rows, sites)
        odds = _odds(logits, old, new)
        odds, noise = odds.where(odds.abs() < LARGEST_ODDS, torch.nan), _noise(logits)
        pulls = odds[1:] - odds[0]
        if len(bad := (pulls.diagonal().abs() > noise).nonzero()):
            raise _own_code(model, int(sites[bad[0]]))
        if pair := _pair(model, sites, (pulls - pulls.T).abs() > noise):
            raise ValueError(
                f"the conditionals of {name} come from no joint law: {pair} move each other's log "
                "odds by different amounts. logits must give each site's law given all the other "
                "sites, not only the earlier ones, and couplings must be symmetric; for a network "
                "that scores whole rows, use EnergyModel with energy = -log p(x)"
            )
        if pair := _pair(model, sites, apart & (pulls.abs() > noise)):
            raise ValueError(f"{name}.interactions() leaves out {pair}, which interact in logits")
        for hook, (found, source) in _shortcut_odds(model, rows, sites, old, new).items():
            if ((found - odds[0]).abs() > noise + _noise(source)).any():
                raise ValueError(
                    f"{name}.{hook} and {name}.logits describe different laws. logits defines the "
                    "law, so override it too, or wrap a log density as an EnergyModel"
                )


def _trial_sites(model: Model, generator: Generator) -> Tensor:
    """All sites, or else a run of them, which holds neighbours, and some others at random."""
    most = min(
        COSTLY_SITES if model.costly else TRIAL_SITES,
        math.isqrt(rows_per_piece(model.n_states)),
        rows_per_piece(model.n_sites),
    )
    keys = uniform((model.n_sites,), generator)
    keys[: most // 2] = -1
    return keys.argsort()[:most].sort().values


def _said_apart(model: Model, sites: Tensor) -> Tensor:
    """(k, k): the pairs of ``sites`` that ``interactions`` leaves out."""
    apart = torch.zeros(len(sites), len(sites), dtype=torch.bool, device=sites.device)
    if (graph := model.interactions()) is None:
        return apart
    shapes = (
        [getattr(part, "shape", None) for part in graph] if isinstance(graph, tuple | list) else []
    )
    if len(shapes) != 2 or not shapes[1] or shapes[0] != (*shapes[1], 2):
        raise ValueError(
            f"{type(model).__name__}.interactions() must return None, or two tensors: the "
            "(edges, 2) pairs i < j and their (edges,) strengths. From a matrix A, return "
            "(pairs := A.triu(1).nonzero()), A[*pairs.T].abs()"
        )
    keys = sites[:, None] * model.n_sites + sites
    listed = torch.isin(keys, graph[0][:, 0].long() * model.n_sites + graph[0][:, 1])
    return ~(listed | listed.T)


def _shortcut_odds(
    model: Model, rows: Tensor, sites: Tensor, old: Tensor, new: Tensor
) -> dict[str, tuple[Tensor, Tensor]]:
    """By each hook that is not built on ``logits``: the first row's odds, and the raw values."""
    own = [name for name in LAW if getattr(type(model), name) is not getattr(Model, name)]
    found = {}
    if "all_logits" in own:
        logits = model.all_logits(rows[:1])[:, sites]
        found["all_logits"] = _odds(logits, old, new)[0], logits
    if "log_odds" in own and model.n_states == 2:
        upward = model.log_odds(rows[:1])[0, sites]
        found["log_odds"] = upward * (new - old), upward
    if "log_density" in own:
        density = model.log_density(rows)
        found["log_density"] = density[1:] - density[0], density
    return found


def _odds(logits: Tensor, old: Tensor, new: Tensor) -> Tensor:
    each = torch.arange(len(old), device=old.device)
    return logits[:, each, new].double() - logits[:, each, old].double()


def _noise(values: Tensor) -> float:
    """How far differences of these numbers may be off by rounding."""
    eps = torch.finfo(values.dtype).eps if values.is_floating_point() else 0
    return TOLERANCE + 16 * eps * float(values.nan_to_num(0, 0, 0).abs().max())


def _pair(model: Model, sites: Tensor, wrong: Tensor) -> str:
    pairs = sites[wrong.nonzero()[:1]].tolist()
    return "".join(f"sites {model.names[i]!r} and {model.names[j]!r}" for i, j in pairs)


def _own_code(model: Model, site: int) -> ValueError:
    return ValueError(
        f"{type(model).__name__}.logits at site {model.names[site]!r} must depend on the row's "
        "other sites alone; look for a coupling of the site with itself, or call eval() to switch "
        "off dropout and batch statistics"
    )
