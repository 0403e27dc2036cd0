import contextlib
import gzip
import itertools
import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torchstein as ts
from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.files.alignments import PROTEIN

MARKOV = "MARKOV\n3\n2 3 2\n3\n1 1\n2 1 0\n3 2 0 1\n3\n1 2 .5\n6\n1 2 3 4 5 6\n12\n" + " ".join(
    map(str, range(1, 13))
)
BAYES = "BAYES\n2\n2 3\n2\n1 0\n2 0 1\n2\n.3 .7\n6 # one line for each parent\n.5 .5 0\n.1 .2 .7\n"
ADABMDCA = "J 0 1 A C 1.5\nJ 2 1 A C -1\n" + "".join(
    f"h {i} {a} 0\n" for i in range(3) for a in "AC"
)


def plmc(alphabet, numbers, *, claimed=None):
    d, q = len(numbers), len(alphabet)
    values = np.random.default_rng(0).normal(size=2 * d * q + d * (d - 1) * q * q)
    return b"".join(
        [
            struct.pack("<5i5f", claimed or d, q, 2, 1, 100, 0.2, 0.01, 16, 0, 2),
            alphabet.encode() + struct.pack("<3f", 1, 0, 1) + b"A" * d,
            struct.pack(f"<{d}i", *numbers) + values.astype("<f4").tobytes(),
        ]
    )


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("path", "tool"), [("plmc/model.params", "plmc"), ("adabmdca/params.dat", "adabmDCA")]
)
def test_conditionals_match_the_tools_own(shared, write, device, path, tool, packed):
    path = shared / "golden" / path
    expected = json.loads(path.with_name("expected.json").read_text())
    model = ts.load(write(packed(path.read_bytes()), "model")).to(device)
    found = model.conditionals(expected["sequences"]).detach().cpu()
    np.testing.assert_allclose(found, expected["conditionals"], atol=1e-6)
    assert "".join(model.states[0]) == expected["alphabet"]
    assert (model.recipe.tool, model.recipe.parameters) == (tool, parameter_fingerprint(model))


def test_the_plmc_model_has_plmcs_own_loss_on_its_alignment(shared):
    model = ts.load(shared / "golden/plmc/model.params")
    data = model.encode(ts.read(shared / "golden/plmc/alignment.fasta"))
    loss = -model(data).gather(2, data.codes.long()[..., None]).log().sum()
    loss += 0.01 * model.fields.square().sum() + model.weights.square().sum()
    assert loss.item() == pytest.approx(1379.3388, abs=0.01)


@pytest.mark.parametrize("alphabet", [PROTEIN, PROTEIN[1:]])
@pytest.mark.parametrize(
    ("name", "alignment"),
    [("x.a2m", ">P/24-28\nmKLvE\n>b\n.-W.E\n"), ("x.fasta", ">a\nKLE\n>b\n-WE\n")],
)
def test_a_protein_model_takes_its_alignment(write, read, alphabet, name, alignment):
    model = ts.load(write(plmc(alphabet, [25, 26, 28]), "model"))
    assert (model.names, model.states[0]) == (("25", "26", "28"), tuple(alphabet))
    expected = [[alphabet.find(letter) for letter in row] for row in ("KLE", "-WE")]
    assert model.encode(read(alignment, name)).codes.tolist() == expected


def test_sparse_and_numbered_adabmdca_files(write):
    couplings = ts.load(write(ADABMDCA)).couplings
    assert (couplings[0, 1, 0, 1], couplings[2, 1, 0, 1]) == (1.5, -1)
    assert couplings.count_nonzero() == 4
    model = ts.load(write("".join(f"h 0 {a} {a}\n" for a in reversed(range(21)))))
    assert (model.states[0], model.fields.tolist()) == (tuple(PROTEIN), [[*range(21)]])


def test_uai_matches_pgmpy(write):
    readwrite = pytest.importorskip("pgmpy.readwrite")
    content = MARKOV.replace(".5", "0.5")
    factors = readwrite.UAIReader(string=content).get_model().factors
    rows = list(itertools.product(range(2), range(3), range(2)))
    expected = [
        sum(np.log(f.values[tuple(row[int(v[4:])] for v in f.variables)]) for f in factors)
        for row in rows
    ]
    model = ts.load(write(content))
    np.testing.assert_allclose(model.log_density(torch.tensor(rows)).detach(), expected)
    assert model.recipe is None


def test_a_bayesian_network_with_a_zero(write):
    found = ts.exact.probabilities(ts.load(write(BAYES)))
    np.testing.assert_allclose(found, [0.15, 0.15, 0, 0.07, 0.14, 0.49])


def test_a_competition_model_has_its_published_marginals(shared):
    samplers = pytest.importorskip("dwave.samplers")
    import dimod

    model, bqm = ts.load(shared / "data/uai/Grids_11.uai"), dimod.BQM("BINARY")
    for sites, table in model.factors:
        energy = -table.detach().flatten().numpy()
        bqm.add_linear(sites[-1], energy[1] - energy[0])
        if len(sites) == 2:
            bqm.add_linear(sites[0], energy[2] - energy[0])
            bqm.add_quadratic(*sites, energy @ [1, -1, -1, 1])
    found = samplers.TreeDecompositionSampler().sample(bqm, beta=1).info["variable_marginals"]
    published = (shared / "data/uai/Grids_11.uai.MAR").read_text().split()[4::3]
    np.testing.assert_allclose([found[k] for k in range(100)], np.float64(published), atol=1e-4)


def test_fitted_can_be_said_either_way(write):
    assert ts.load(write(BAYES), fitted=True).recipe.tool
    assert ts.load(write(ADABMDCA), fitted=False).recipe is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("MARKOV 1000000000000 2 2", "ends before the cardinalities"),
        ("MARKOV 1 2 1000000000000 1 0", "ends before the count of the sites of factor 1"),
        ("MARKOV 1 1000000000000 0", "cardinalities must be"),
        ("MARKOV 1 2 1 1 5 2 1 1", "lists site 5"),
        ("MARKOV 1 2 1 1 -1 2 1 1", "not negative"),
        ("MARKOV 1 2 1 1 0 3 1 1 1", "table 0 has 3 entries"),
        ("MARKOV 1 2 1 1 0 2 1 -1", "holds -1"),
        ("MARKOV 1 2 1 1 0 2 1 nan", "holds nan"),
        ("MARKOV 1 2 1 1 0 2 0 0", "rules out every row"),
        ("MARKOV 1 2 1 1 0 2 1 1 7", "follow the last table"),
        (MARKOV[:-3], "ends before table 2"),
        (plmc("-AC", [1, 2], claimed=2**31 - 1), "its header claims"),
        (plmc("-AC", [1, 2])[:-1], "its header claims"),
        (plmc("-AA", [1, 2]), "distinct"),
        ("J 0 1 A C 1\n", "no line 'h i a v'"),
        ("h 2000000000 A 1\n", "one line 'h i a v' for each"),
        (ADABMDCA[:-8], "one line 'h i a v' for each"),
        (ADABMDCA[:-16], "fields for only 2 sites"),
        (ADABMDCA + "J 1 0 C A 2\n", "more than once"),
        (ADABMDCA + "J 1 1 C A 2\n", "two of the 3 sites"),
        (ADABMDCA + "J 0 2 W A 2\n", "'W', which has no field"),
        (ADABMDCA + "J 0 2 A A nan\n", "finite"),
        (ADABMDCA + "J 0 2 1.5\n", "expected lines 'J i j a b v'"),
        (ADABMDCA + "hello\n", "line 9 is neither"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "plmc",
)
def test_bad_files_get_a_message(write, content, message):
    with pytest.raises(ValueError, match=message):
        ts.load(write(content))


@pytest.mark.parametrize(
    "content",
    [MARKOV.encode(), BAYES.encode(), ADABMDCA.encode(), plmc("-A", [1, 2])],
    ids=["markov", "bayes", "adabmdca", "plmc"],
)
@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.integers(0, 140),
            st.integers(0, 4),
            st.binary(max_size=4)
            | st.sampled_from(b"0|1|9|-| |\n|e99|99999999999|nan".split(b"|")),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_a_mutated_file_gives_a_model_or_a_message(write, content, edits):
    for start, length, inserted in edits:
        content = content[:start] + inserted + content[start + length :]
    try:
        model = ts.load(write(content))
    except ValueError as error:
        assert error.__cause__ is None or content.startswith(b"\x1f\x8b")  # noqa: PT017
    else:
        assert not any(parameter.isnan().any() for parameter in model.parameters())
        assert model.all_logits(torch.zeros(1, model.n_sites).long()).shape[1] == model.n_sites


# A site's number is its column in the file, counted from the start in the focus's title.
@pytest.mark.parametrize(
    ("name", "content", "numbers", "options"),
    [
        ("x.a2m", ">Q/2-4\nK-LE--\n>b/1-6\nRAIDGG\n", [2, 4, 5], {}),
        ("x.fasta", ">Q/2-4\nK-LE--\n>b\nRAIDGG\n", [2, 4, 5], {}),
        ("x.a2m", ">Q/24-27\nmK..LE\n>b\n.RagID\n", [25, 28, 29], {}),
        ("x.fasta", ">Q\nK-LE\n>b\nRAID\n", [1, 3, 4], {}),
        ("x.fasta", ">Q/2-4\nK-LE--\n>b/1-6\nRAIDGG\n", [2, 4, 5], {"focus": "Q"}),
        ("x.a2m", ">b/2-6\nRaAID\n>Q\nK.-LE\n", [1, 4, 5], {"focus": "Q"}),
    ],
)
def test_a_focused_plmc_model_lines_up_or_says_how(write, read, name, content, numbers, options):
    model = ts.load(write(plmc(PROTEIN, numbers), "model"))
    rows = model.decode(model.encode(read(content, name, **options)).codes)
    assert sorted(map("".join, rows)) == ["KLE", "RID"]
    if options:
        with pytest.raises(ValueError, match="focus="):
            model.encode(read(content, name))


def test_adabmdca_spins(write):
    model = ts.load(write("J 0 1 0.5\nh 1 -0.2\nh 0 0.1\n"))
    weights = [np.exp(0.5 * s * t + 0.1 * s - 0.2 * t) for s in (-1, 1) for t in (-1, 1)]
    np.testing.assert_allclose(ts.exact.probabilities(model), weights / np.sum(weights), 1e-6)
    assert model.states[0] == (0, 1)
    with pytest.raises(ValueError, match="one line 'h i v' for each"):
        ts.load(write("h 1 0.1\n"))


def test_a_numbered_adabmdca_model_takes_numbers_and_bases(write, tmp_path):
    model = ts.load(write("".join(f"h {i} {a} 0\n" for i in range(3) for a in range(5))))
    ts.save(model, tmp_path / "saved")
    for rows in ([[0, 1, 4]], ["-AT"], ["-AU"]):
        assert ts.load(tmp_path / "saved").encode(rows).codes.tolist() == [[0, 1, 4]]


@pytest.mark.parametrize("writer", ["UAIWriter", "BIFWriter"])
def test_the_bayesian_networks_that_pgmpy_writes(write, writer):
    readwrite = pytest.importorskip("pgmpy.readwrite")
    from pgmpy.models import DiscreteBayesianNetwork

    sizes = {"a": 2, "b": 3, "c": 4}
    network = DiscreteBayesianNetwork(["ab", "cb", "ac"])
    network.get_random_cpds(sizes, inplace=True, seed=0)
    model = ts.load(write(str(getattr(readwrite, writer)(network))))
    rows = itertools.product(*map(range, sizes.values()))
    expected = [network.get_state_probability(dict(zip("abc", row, strict=True))) for row in rows]
    np.testing.assert_allclose(ts.exact.probabilities(model), expected, 1e-6)
    assert (type(model), model.states[2]) == (ts.BayesianNetwork, (0, 1, 2, 3))


def test_a_bayes_file_of_mere_potentials_is_refused(write):
    with pytest.raises(ValueError, match=r"table 1 sums to 1\.4.*MARKOV"):
        ts.load(write(BAYES.replace(".5 .5", ".5 .9")))


BIF = """// Rain
network n { }
variable rain { type discrete [ 2 ] { no, yes }; }
variable wet {
  type discrete [ 2 ] { dry, wet };
}\t
probability ( rain ) {
  table 0.8, 0.2;
}
probability ( wet | rain ) {
  (yes) 0.0, 1.0;
  (no) 0.75, 0.25;
}"""


def test_bif_files(write):
    pytest.importorskip("pgmpy")
    model = ts.load(write(BIF.replace("\n", "\r\n")))
    assert model.parents == {"rain": (), "wet": ("rain",)}
    np.testing.assert_allclose(ts.exact.probabilities(model), [0.6, 0.2, 0, 0.2])
    for old, new, message in [("(yes)", "default", "default"), ("(yes) 0.0, 1.0;", "", "sum to 0")]:
        with pytest.raises(ValueError, match=message):
            ts.load(write(BIF.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new"),
    [("dry", "{}"), ("0.8", "{}"), ("2", "{}"), ("  type", "property x = {};\n type")],
)
def test_code_in_a_bif_file_is_not_run(write, tmp_path, monkeypatch, old, new):
    pytest.importorskip("pgmpy")
    monkeypatch.chdir(tmp_path)
    with contextlib.suppress(ValueError):
        ts.load(write(BIF.replace(old, new.format("__import__('os').mkdir('ran')"))))
    assert not (tmp_path / "ran").exists()
