import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

import torchstein as ts
from torchstein.files.alignments import DNA, PROTEIN, RNA, relatives


def letters(data):
    return ["".join(x if isinstance(x, str) else "?" for x in row) for row in np.asarray(data)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.fasta", ">a\nAC\nDE\n\n>b\n-CXW\n"),
        ("x.txt", ">a\r\nacde\r\n>b\r\n.cxw\r\n\r\n"),
        ("x.a2m", ">a\nAC..DEk\n>b\n-CkkXW.\n"),
        ("x.a3m", ">a\nACDEk\n>b\n-CkkXW\n"),
        ("x.fa", ">a\nAC..DEk\n>b\n-CkkXW.\n"),
        ("x.fa", ">a\nACDEk\n>b\n-CkkXW\n"),
        ("x.sto", "# STOCKHOLM 1.0\n#=GF ID x\na AC..\nb -Ckk\n\na DE\nb XW\n//\n"),
        ("x.sto", "# STOCKHOLM 1.0\na AC-DE\nb -CKXW\n#=GC RF xx.xx\n//\n"),
    ],
)
def test_every_format_gives_the_match_columns(read, name, content):
    data = read(content, name)
    assert letters(data) == ["ACDE", "-C?W"]
    assert data.states == (tuple(PROTEIN),) * 4
    assert data.names == ("1", "2", "3", "4")


@pytest.mark.parametrize(
    ("sequence", "alphabet"), [("ACGUN", RNA), ("ACGTN", DNA), ("ACGTE", PROTEIN)]
)
def test_the_alphabet(read, sequence, alphabet):
    data = read(f">a\n{sequence}\n", "x.fa")
    assert data.states[0] == tuple(alphabet)
    assert data.n_missing == sequence.count("N")


def test_without_the_gap(read):
    content = ">a\nA-E\n>b\nWCE\n"
    data = read(content, "x.fa", gap=False)
    assert (letters(data), data.states[0]) == (["A?E", "WCE"], tuple(PROTEIN[1:]))
    gapless = ts.Independent(torch.zeros(3, 20), states=PROTEIN[1:])
    assert torch.equal(gapless.encode(read(content, "x.fa")).codes, data.codes)


def test_a_focus_sequence_numbers_the_sites(read):
    assert read(">P1/24-28\nmKL.vE\n>b\n.KIa.E\n", "x.a2m").names == ("25", "26", "29")


@pytest.mark.parametrize("identity", [0.5, 0.8, 0.9, 1.0])
def test_weights_and_groups_follow_their_definitions(identity):
    rows = np.random.default_rng(0).integers(0, 3, (1500, 10), dtype=np.uint8)
    neighbours = np.rint(10 * (1 - cdist(rows, rows, "hamming"))) >= 10 * identity
    weights, groups = relatives(rows, identity)
    np.testing.assert_allclose(weights, 1 / neighbours.sum(1))
    n_groups, expected = connected_components(neighbours)
    assert groups.max() + 1 == n_groups
    assert np.array_equal(groups[:, None] == groups, expected[:, None] == expected)


def test_only_long_alignments_are_reweighted_by_default(read):
    def content(length):
        return "".join(f">{k}\n{residue * length}\n" for k, residue in enumerate("EEW"))

    assert read(content(30), "x.fa").weights.tolist() == [0.5, 0.5, 1]
    assert read(content(30), "x.fa", reweight=0).weights is None
    assert read(content(30), "x.fa").groups.tolist() == [0, 0, 1]
    assert read(content(30), "x.fa", reweight=0).groups is None
    assert read(content(8), "x.fa").weights is None
    assert read(content(8), "x.fa", reweight=0.9).weights.tolist() == [0.5, 0.5, 1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (">a\nACDE\n>b\nACD\n", {}, "'b' has 3 columns.*aligned"),
        (">a\nAC1E\n", {}, "'1' in column '3'"),
        ("ACDE\n", {}, "no sequence"),
        (">a\n", {}, "no columns"),
        (">a\nACDE\n", {"reweight": 80}, "from 0 to 1"),
    ],
)
def test_bad_alignments_get_a_message(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, "x.fasta", **options)


def test_pf00014(shared):
    data = ts.read(shared / "data/pf00014/PF00014_mgap6.fasta.gz")
    assert (data.shape, len(data.codes.unique(dim=0))) == ((13_600, 53), 8871)
    neighbours = ((data.codes == data.codes[5000]).sum(1) >= 43).sum()
    assert data.weights[5000] == 1 / int(neighbours)
    assert len(data.groups.unique()) == 4123


@pytest.mark.parametrize(
    "content",
    [
        "ACDE\n-CXW\n",
        "\r\nacde \r\n-cxw\r\n\r\n",
        ">a\nACDE\n>b\n-CXW\n",
        "CLUSTAL W (1.83)\n\n\na    AC\nb    -C\n      *\n\na    DE\nb    XW\n",
    ],
)
def test_aln_files(read, content):
    data = read(content, "x.aln")
    assert (letters(data), data.names) == (["ACDE", "-C?W"], ("1", "2", "3", "4"))
    assert data.states[0] == tuple(PROTEIN)


def test_a_ragged_aln_file_names_its_line(read):
    with pytest.raises(ValueError, match="'line 3' has 3 columns"):
        read("ACDE\n\nACD\n", "x.aln")


@pytest.mark.parametrize("name", ["x.fasta", "x.a2m"])
@pytest.mark.parametrize("states", [".ACGU", "-ACGT"])
def test_a_dot_is_a_gap_and_t_is_u(read, name, states):
    content, expected = ">a\nA.GU\n>b\n.CGU\n", [[1, 0, 3, 4], [0, 2, 3, 4]]
    assert read(content, name, states=states).codes.tolist() == expected
    model = ts.Independent(torch.zeros(4, 5), states=states)
    assert model.encode(read(content, name)).codes.tolist() == expected
    assert model.encode(["A.GU", ".CGU"]).codes.tolist() == expected


def test_an_alignment_of_spins(read):
    data = read(">a\n011\n>b\n100\n", "x.fasta")
    assert (data.states[0], data.codes.tolist()) == ((0, 1), [[0, 1, 1], [1, 0, 0]])


def test_alignments_of_one_family_match_however_they_are_numbered(read):
    first, second = (read(f">P/{k}-{k + 2}\nKLE\n>b/1-2\n-WE\n", "x.a2m") for k in (24, 25))
    model = ts.Independent(torch.zeros(3, 21), names=first.names, states=PROTEIN)
    assert torch.equal(model.encode(second).codes, first.codes)
    assert read(">P/24-26\nKLE\n>b/1-2\n-WE\n", "x.fasta").names == ("1", "2", "3")


def test_a_run_of_columns_goes_by_the_residues_numbers(read):
    data = read(">P1/24-28\nACDEF\n>b\nACDEW\n", "family.fasta", columns="25..27")
    assert data.names == ("25", "26", "27")
    assert np.asarray(data)[0].tolist() == ["C", "D", "E"]
