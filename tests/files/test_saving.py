import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import torchstein as ts
from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.files.saving import _checksum
from torchstein.models import DEFINED_BY_CODE, FAMILIES, family_named

VERSION_1 = Path(__file__).with_name("version_1")
ROWS = ts.as_data(
    np.random.default_rng(0).choice(["no", "yes"], (40, 3)), names=["cough", "fièvre", "=A1"]
)
SAVED = sorted(FAMILIES.keys() - DEFINED_BY_CODE)


def example(family):
    """A small model with random parameters, and rows for it."""
    if family == "ergm":
        terms = {"edges": -1.0, "triangles": 0.3}
        return ts.ERGM(3, terms), [[0, 1, 1], [1, 0, 0], [1, 0, 0]]
    options = {"rbm": {"n_hidden": 2}, "bayesiannetwork": {"scopes": [(0, 2, 1)]}}
    model = ts.fit(family_named(family), ROWS, rng=0, **options.get(family, {}))
    return model, np.asarray(ROWS)[:2].tolist()


def rewrite(path, *, sign=True, tensors=(), **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | changes
    tensors = {key: value.clone() for key, value in load_file(path).items()} | dict(tensors)
    if sign:
        del metadata["checksum"]
        metadata["checksum"] = _checksum(metadata, tensors)
    save_file(tensors, path, metadata)


@pytest.fixture
def path(tmp_path):
    ts.save(ts.Ising.lattice((2, 2)), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("family", SAVED)
def test_a_round_trip_keeps_everything(path, device, family):
    model, rows = example(family)
    ts.save(model.to(device).double(), path)
    again = ts.load(path).to(device)
    assert (type(again), again.dtype) == (type(model), torch.float64)
    assert (again.names, again.states, again.recipe) == (model.names, model.states, model.recipe)
    assert torch.equal(again(rows), model(rows))
    assert family == "ergm" or again.recipe.parameters == parameter_fingerprint(again)


@pytest.mark.parametrize("family", sorted(p.stem for p in VERSION_1.glob("*.safetensors")))
def test_files_of_version_1_still_open(family):
    expected = json.loads((VERSION_1 / "conditionals.json").read_text())[family]
    model = ts.load(VERSION_1 / f"{family}.safetensors")
    np.testing.assert_allclose(model(expected["rows"]).detach(), expected["values"], atol=1e-5)
    assert family == "ergm" or model.recipe.parameters == parameter_fingerprint(model)


def test_the_size_does_not_grow_with_the_training_rows(path):
    many = ROWS.annotate(counts=[500] * 40).annotate(groups=range(20_000), weights=[2] * 20_000)
    ts.save(ts.fit(ts.Ising, many), path)
    assert path.stat().st_size < 2000


def test_a_gzipped_model(path, write):
    assert ts.load(write(gzip.compress(path.read_bytes()))).n_sites == 4


def test_every_truncation_is_refused(path):
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"model\.safetensors"):
            ts.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "pt"}, "ts.save did not write it"),
        ({"format_version": "2"}, "version 2.*upgrade"),
        ({"sign": False, "tensors": {"config.fields": torch.ones(4)}}, "checksum"),
        ({"family": "os.system"}, "not a family"),
        ({"family": "maskedlm"}, "not a family"),
        ({"family": "rbm"}, "damaged"),
        ({"config": "[" * 10**5}, "damaged"),
        ({"recipe": '{"parameters": "", "options": 3}'}, "wrong kind of value for options"),
        ({"tensors": {"config.fields": torch.full((4,), torch.nan)}}, "finite"),
        ({"tensors": {"config.edges": torch.tensor([[0, 9]] * 4)}}, "edges must"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inconsistent_files_get_a_message(path, changes, message):
    rewrite(path, **changes)
    with pytest.raises(ValueError, match=message):
        ts.load(path)


def test_pickles_and_data_files_are_refused(path, write):
    torch.save(torch.ones(2), path)
    for pickled in (path, write(pickle.dumps([1]))):
        with pytest.raises(ValueError, match="never loaded"):
            ts.load(pickled)
    with pytest.raises(ValueError, match="not a torchstein, UAI"):
        ts.load(write("a,b\n0,1\n"))


def test_what_cannot_be_loaded_is_not_saved(path):
    class Ising(ts.Ising):
        pass

    before, broken = path.read_bytes(), ts.Ising.lattice((2, 2))
    broken.fields.data[0] = torch.nan
    for model, message in [
        (Ising.lattice((2, 2)), "defined by your code"),
        (ts.EnergyModel(lambda x: x.sum(1), 2, states=(0, 1)), "code"),
        (broken, "fields is not finite"),
        (path, "a model and then a path"),
    ]:
        with pytest.raises(ValueError, match=message):
            ts.save(model, path)
    assert path.read_bytes() == before


def test_family_names():
    assert all(family_named(name).__name__.lower() == name for name in SAVED)
    assert family_named("K-Pairwise") is ts.KPairwise
    with pytest.raises(ValueError, match="the families are independent, ising"):
        family_named("isng")


def test_a_model_of_one_site_is_saved(tmp_path):
    model = ts.fit(ts.Independent, [[0], [1], [1]], rng=0)
    ts.save(model, tmp_path / "model")
    assert torch.equal(ts.load(tmp_path / "model").fields, model.fields)
