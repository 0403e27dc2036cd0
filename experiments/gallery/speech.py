"""Which model best describes patches of binarised spectrograms of spoken digits?

python -m experiments.gallery.speech [--data PATH]
"""

import zipfile
from pathlib import Path

import numpy as np
import torch
from scipy.io import wavfile

import torchstein as ts
from experiments.gallery.common import (
    COLOURS,
    figure,
    options,
    p_text,
    print_table,
    sizes,
    standing,
)
from experiments.gallery.sources import data_file

N_BANDS, N_FRAMES, BAND_HZ, HOP = 16, 6, 250, 128
HELD_OUT_TAKES, N_DRAWS = 5, 4000
NAMES = [f"{BAND_HZ * band} Hz t{frame}" for band in range(N_BANDS) for frame in range(N_FRAMES)]
LATTICE = ts.Ising.lattice((N_BANDS, N_FRAMES), periodic=False).couplings != 0
CANDIDATES = {
    "independent": (ts.Independent, {}),
    "lattice Ising": (ts.Ising, {"graph": LATTICE}),
    "full Ising": (ts.Ising, {}),
    "full Ising, by likelihood": (ts.Ising, {"method": "likelihood"}),
    "RBM": (ts.RBM, {"epochs": 200, "l2": 0.001}),
    "RBM, by PCD": (ts.RBM, {"method": "pcd"}),
}


def patches_of(sound: np.ndarray) -> torch.Tensor:
    """(patches, sites): whether each band is louder than its median over the recording."""
    signal, window = torch.tensor(sound).float(), torch.hann_window(2 * HOP)
    spectrum = torch.stft(signal, 2 * HOP, HOP, window=window, return_complex=True)
    power = spectrum[1:].abs().square().unflatten(0, (N_BANDS, -1)).sum(1)
    loud = power > power.quantile(0.5, dim=1, keepdim=True)
    return loud.unfold(1, N_FRAMES, 2).transpose(0, 1).flatten(1)


def read(path: Path) -> tuple[ts.Data, ts.Data]:
    """The patches to fit and to test, grouped by recording."""
    with zipfile.ZipFile(path) as archive:
        files = sorted(archive.namelist())
        patches = [patches_of(wavfile.read(archive.open(name))[1]) for name in files]
    recordings = np.repeat(files, list(map(len, patches)))
    data = ts.as_data(torch.cat(patches), names=NAMES, groups=recordings)
    takes = torch.tensor([int(Path(name).stem.split("_")[2]) for name in recordings])
    return data.take(takes >= HELD_OUT_TAKES), data.take(takes < HELD_OUT_TAKES)


def sheet_of(codes: torch.Tensor) -> torch.Tensor:
    """Eight random patches, framed, in two rows."""
    chosen = torch.randperm(len(codes), generator=torch.Generator().manual_seed(0))[:8]
    patches = codes[chosen].float().view(2, 4, N_BANDS, N_FRAMES)
    framed = torch.nn.functional.pad(patches, (1, 1, 1, 1), value=0.3)
    return framed.transpose(1, 2).flatten(2).flatten(0, 1)


def draw(rows: dict[str, torch.Tensor], results: dict[str, ts.Result]) -> None:
    bins = {"bins": [*range(0, 96, 6), 97], "density": True}
    with figure("speech", (12, 5.4)) as canvas:
        grid = canvas.subplots(3, len(rows), height_ratios=(1.3, 1, 1.2))
        for (examples, counts, pairs), (name, codes) in zip(grid.T, rows.items(), strict=True):
            examples.imshow(sheet_of(codes), cmap="Greys", origin="lower")
            examples.set_title(name.replace(", ", ",\n"), fontsize="medium")
            examples.axis("off")
            counts.hist(codes.sum(1), color=COLOURS[1], **bins)
            counts.hist(rows["data"].sum(1), color="black", histtype="step", **bins)
            counts.set(xlabel="loud sites", yticks=[])
            counts.sharey(grid[1, 0])
            pairs.axis("off")
            if name in results:
                scores = results[name].pair_scores
                image = pairs.imshow(scores, cmap="RdBu_r", vmin=-25, vmax=25, origin="lower")
        scale = grid[2, 0].inset_axes((0.15, 0.05, 0.08, 0.9))
        canvas.colorbar(image, cax=scale, label="errors at pairs,\nin sd")


def main() -> None:
    training, held = read(data_file(options(__doc__).data, "speech/fsdd.zip"))
    print(f"Fitting to {len(training):,} patches, and testing on {len(held):,}.")
    models = {
        name: ts.fit(family, training, rng=0, **settings)
        for name, (family, settings) in CANDIDATES.items()
    }
    comparison = ts.compare(models, held, rng=0)
    by_likelihood = ts.compare(models, held, loss="likelihood", rng=0)
    results = {name: ts.gof_test(model, held, refit=False, rng=0) for name, model in models.items()}
    rows = {"data": held.codes}
    rows |= {name: ts.sample(model, N_DRAWS, rng=0) for name, model in models.items()}
    print(comparison, by_likelihood, sep="\n\n")
    print_table(
        [
            {
                "Model": name,
                "Pseudolikelihood": standing(comparison, name),
                "Likelihood": standing(by_likelihood, name),
                "p": p_text(results[name]),
                "Loud sites": float(rows[name].sum(1).float().mean()),
            }
            | sizes(results[name])
            for name in comparison.table.index
        ]
    )
    print(
        f"The held-out patches have {held.codes.sum(1).float().mean():.1f} loud sites on average."
    )
    for name in list(models)[1:]:
        print(f"\n{name}:\n{results[name]}")
    draw(rows, results)


if __name__ == "__main__":
    main()
