"""What each rank runs under torchrun. It writes what it found to FOLDER/RANK.json."""

import json
import sys
from pathlib import Path

import lightning
import torch
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import torchstein as ts
from tests.training import every_source
from tests.training.learner import Learner, trainer_options
from tests.training.rows import exact_rows, lattice, recording, watched
from torchstein.goodness import stream
from torchstein.integrations.lightning import GoodnessOfFitCallback


def main(folder):
    dist.init_process_group("gloo")
    rank, model, found = dist.get_rank(), lattice(), {}

    def shard(rows, cut):
        return rows[cut:] if rank else rows[:cut]

    def level(seed):
        rows = exact_rows(150, seed)
        rows = rows[rows.sum(1).argsort(stable=True)]
        batches = shard(rows, 40).split(32)
        return watched(model, batches, rng=seed, n_resamples=99, independent=True).pvalue

    def family(rows, cut, **options):
        return ts.gof_test(model, shard(rows, cut), refit=True, distributed=True, **options)

    wrong = exact_rows(1000, 0, coupling=0.45)
    found["level"] = [level(seed) for seed in range(100)]
    found["uneven"] = watched(DistributedDataParallel(lattice()), [shard(wrong, 100)]).to_dict()
    found["empty"] = watched(model, [shard(wrong, 0)], rng=0).to_dict()
    found["repeated"] = watched(model, [wrong], rng=0).to_dict()
    found["one row"] = ts.gof_test(model, shard(wrong[:1], 1), distributed=True).to_dict()

    sampler = DistributedSampler(wrong[:101], shuffle=False)
    loader = DataLoader(wrong[:101], 10, sampler=sampler)
    found["padded"] = [
        watched(model, loader, sampler=sampler).n_rows,
        ts.gof_test(model, loader, distributed=True).n_rows,
    ]
    try:
        watched(lattice(rank), [wrong])
    except ValueError as error:
        found["different"] = str(error)

    found["family level"] = [
        family(exact_rows(300, seed), 100, rng=seed, n_resamples=19).pvalue for seed in range(30)
    ]
    parity = exact_rows(2000, 1)
    parity[::4, 2] = parity[::4, 0] * parity[::4, 1]
    parity = parity[torch.randperm(2000, generator=torch.Generator().manual_seed(0))]
    found["family"] = family(parity, 700, rng=0, n_resamples=39).to_dict()
    parity[::50, 5] = torch.nan
    found["family, empty"] = family(parity, 2000, rng=0, n_resamples=39).to_dict()
    found["family, few"] = family(wrong[:40], 15, rng=0).to_dict()
    fitted = ts.fit(ts.Ising, wrong)
    found["fitted"] = ts.gof_test(fitted, shard(wrong, 300), distributed=True, rng=0).question

    def anytime(batches, **options):
        monitor, results = ts.Monitor(model, anytime=True, **{"rng": 0} | options), []
        for batch in batches:
            monitor.update(batch)
            results.append(monitor.compute())
        return results[-1].to_dict()

    found["anytime"] = {
        "uneven": anytime(shard(part, 50) for part in wrong.split(250)),
        "empty": anytime([shard(wrong, 0)]),
        "repeated": anytime([wrong]),
    }
    found["anytime level"] = [
        anytime([shard(x, 20) for x in exact_rows(100, k).split(50)], rng=k, n_resamples=9)[
            "pvalue"
        ]
        for k in range(20)
    ]
    try:
        anytime([recording(1000, 0) if rank else wrong])
    except ValueError as error:
        found["anytime chain"] = str(error)

    stream.MOST_WAITING = 256
    found["long"] = watched(model, [shard(wrong, 100)], rng=0).to_dict()
    found["recording"] = watched(model, [shard(recording(3000, 0, 0.6), 2900)], rng=0).to_dict()

    found["sources"] = {name: every_source.verdicts(name, rank) for name in every_source.SOURCES}

    callback = GoodnessOfFitCallback(rng=0)
    options = trainer_options(folder) | {"devices": 2, "strategy": "ddp", "logger": False}
    trainer = lightning.Trainer(max_epochs=2, callbacks=[callback], **options)
    trainer.fit(Learner(), DataLoader(wrong, 100), DataLoader(exact_rows(301, 1), 50))
    found["lightning"] = callback.result.to_dict()
    found["metric"] = float(trainer.callback_metrics["effect"])
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
