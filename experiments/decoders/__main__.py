"""The level, power and cost of the test of causal language models, on distilgpt2.

python -m experiments.decoders [power] [level] [cost] [causes] [strings] [fresh]
"""

import math
import sys
import time
from functools import cache

import numpy as np
import torch

import torchstein as ts
from experiments.decoders import peers
from experiments.decoders.pools import DECODERS, N_TOKENS, NAME, pool
from experiments.decoders.remembered import N_COPIES, Remembered
from experiments.network_level import report

LEVEL_TRIALS, POWER_TRIALS = 1000, 200
#: Gross errors show in so few tokens that part of their pools is enough.
READ = {"top-k 50": 64, "repetition penalty 1.05": 64}
#: Completions and tokens of each. A trial takes at most half of a pool.
SIZES = [(1, 4), (1, 8), (1, 12), (1, 16), (1, 24), (1, 32), (2, 24)]
SIZES += [(n, N_TOKENS) for n in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)]


@cache
def plain() -> ts.CausalLM:
    return ts.CausalLM.from_pretrained(NAME)


def completions(decoder: str, n_rows: int) -> list[torch.Tensor]:
    return [ids[:n_rows] for ids in pool(decoder, plain().network, plain().tokenizer)]


def pvalue(data: Remembered, rows: np.ndarray, length: int, seed: int) -> float:
    table = [[row, length] for row in rows.tolist()]
    return ts.gof_test(data, table, n_resamples=N_COPIES, rng=seed).pvalue


def tokens_needed(data: Remembered, rejects) -> float:
    """For 80% power, between the two nearest sizes, in the better form of a test. Else inf."""
    rng, before = np.random.default_rng(0), None
    for n_rows, length in SIZES:
        if 2 * n_rows > len(data.places):
            break
        picks = [rng.choice(len(data.places), n_rows, replace=False) for _ in range(POWER_TRIALS)]
        # A size at which the first tenth of the trials nearly all fail is far too small.
        trials = [rejects(rows, length, rng) for rows in picks[: POWER_TRIALS // 10]]
        if np.mean(trials, 0).max() > 0.35:
            trials += [rejects(rows, length, rng) for rows in picks[len(trials) :]]
        size = n_rows * (data.places[:, :length] >= 0).sum(1).float().mean()
        now = np.mean(trials, 0).max(), math.log(size)
        if now[0] >= 0.8:
            return math.exp(np.interp(0.8, *zip(before or now, now, strict=True)))
        before = now
    return math.inf


def power() -> None:
    own, ratios = Remembered(plain(), "plain"), []
    for decoder in list(DECODERS)[1:]:
        data = Remembered(plain(), decoder, READ.get(decoder))
        tests = [
            lambda rows, n, rng, data=data: [pvalue(data, rows, n, rng.integers(2**62)) <= 0.05],
            lambda *trial, data=data: peers.ranks(data, own, *trial),
            lambda *trial, data=data: peers.kolmogorov(data, *trial),
        ]
        needed, most = (
            np.array([tokens_needed(data, test) for test in tests]),
            len(data.impossible) / 2,
        )
        cells = [f"{n:,.0f}" if n < math.inf else f"over {most:,.0f}" for n in needed]
        print(f"| {decoder} | {' | '.join(cells)} |", flush=True)
        ratios.append(needed.clip(max=most)[1:] / min(needed[0], most))
    print("ratios to the rank test and to Kolmogorov-Smirnov:", np.exp(np.log(ratios).mean(0)))


def level() -> None:
    for decoder in ("plain", "top-k 50", "top-p 0.95"):
        model = ts.CausalLM(plain().network, plain().tokenizer, **DECODERS[decoder][1])
        data, rng = Remembered(model, decoder), np.random.default_rng(0)
        everything = np.arange(len(data.places))
        print(f"{decoder}, the whole pool: p = {pvalue(data, everything, N_TOKENS, 0)}")
        for n_rows in (1, 4, 16):
            picks = (rng.choice(everything, n_rows, replace=False) for _ in range(LEVEL_TRIALS))
            found = [pvalue(data, rows, N_TOKENS, seed) for seed, rows in enumerate(picks)]
            report(f"{decoder}, {n_rows} completions", found)


@torch.no_grad()
def cost() -> None:
    prompts, rows = completions("top-p 0.95", 32)
    nucleus = ts.CausalLM(plain().network, plain().tokenizer, top_p=0.95)
    calls = {
        "one forward pass": lambda: plain().network(rows, attention_mask=torch.ones_like(rows)),
        "the test": lambda: ts.gof_test(plain(), rows, prompts=prompts, rng=0),
        "the test with top-p": lambda: ts.gof_test(nucleus, rows, prompts=prompts, rng=0),
    }
    for model in (plain(), nucleus):
        start = time.process_time()
        ts.gof_test(model, rows[:2, :6], prompts=prompts[:2], rng=0)
        print(f"a model's first test takes {time.process_time() - start:.1f} s more")
    for name, call in [*calls.items()] * 2:
        start = time.process_time()
        call()
        print(f"{name}: {time.process_time() - start:.2f} s of CPU", flush=True)


def causes() -> None:
    for decoder, n_rows in zip(list(DECODERS)[1:], (64, 8, 16, 8, 64), strict=True):
        prompts, rows = completions(decoder, n_rows)
        result = ts.gof_test(plain(), rows, prompts=prompts, rng=0)
        found = [finding.description for finding in result.findings[:1]]
        print(f"{decoder}, {n_rows} completions: p = {result.pvalue}, {found}", flush=True)


def strings() -> None:
    prompts, rows = completions("plain", 128)
    tokenizer = plain().tokenizer
    texts = tokenizer.batch_decode(rows[:, prompts.shape[1] :], skip_special_tokens=True)
    for name, data in {"tokenised again": tokenizer(texts)["input_ids"], "strings": texts}.items():
        start = time.process_time()
        result = ts.gof_test(plain(), data, prompts=prompts, rng=0)
        found = [finding.description for finding in result.findings[:2]]
        print(f"{name}: p = {result.pvalue}, {found}, {time.process_time() - start:.0f} s of CPU")


def fresh() -> None:
    """Independent trials, on a chain whose rare draws lead to wide choices, and back."""
    noise = torch.randn(30, 30, generator=torch.Generator().manual_seed(0))
    table = noise * torch.linspace(4, 0.2, 30)[:, None] - torch.linspace(0, 4, 30)
    for n_rows, length in [(1, 4), (1, 32), (4, 32)]:
        model = ts.Autoregressive(lambda x: table[torch.nn.functional.pad(x, (1, -1))], length, 30)
        sets = ts.sample(model, LEVEL_TRIALS * n_rows, rng=0).split(n_rows)
        options = {"n_resamples": N_COPIES, "independent": True}
        found = [ts.gof_test(model, x, rng=k, **options).pvalue for k, x in enumerate(sets)]
        report(f"a Markov chain, {n_rows} of {length} tokens", found)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (power, level, cost, causes, strings, fresh)}
    for name in sys.argv[1:] or studies:
        studies[name]()
