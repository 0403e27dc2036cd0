import gzip
import io
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import torchstein as ts

BITS = np.random.default_rng(0).integers(0, 2, (12, 5))
TRIALS = np.random.default_rng(1).integers(0, 2, (3, 4, 6)).astype(np.uint8)


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def claiming(shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue() + bytes(64)


def save_matlab_hdf5(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({name: array.T for name, array in arrays.items()})
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.mark.parametrize(
    "array",
    [
        BITS,
        BITS.astype(bool),
        BITS.astype(">f4") * 2 - 1,
        np.asfortranarray(BITS.astype(np.uint16)),
        np.array(["no", "yes"])[BITS],
        np.array([b"n", b"y"])[BITS],
        np.rec.fromarrays(BITS.T),
        np.column_stack([np.arange(12), BITS]),
    ],
)
def test_npy(read, array):
    assert read(npy(array), "x.npy").codes.tolist() == BITS.tolist()


def test_a_gzipped_array_is_known_by_its_first_bytes(read):
    assert read(gzip.compress(npy(BITS)), "x.gz").codes.tolist() == BITS.tolist()


def test_the_site_axis_and_groups(read):
    assert read(npy(BITS.T), "x.npy", site_axis=0).codes.tolist() == BITS.tolist()
    with pytest.raises(ValueError, match=r"shape \(3, 4, 6\).*site_axis="):
        read(npy(TRIALS), "x.npy")
    data = read(npy(TRIALS), "x.npy", site_axis=1)
    assert data.codes.tolist() == [TRIALS[k, :, t].tolist() for k in range(3) for t in range(6)]
    assert data.groups.tolist() == [0] * 6 + [1] * 6 + [2] * 6


def test_options_on_an_array(read):
    data = read(npy([[0, 1, 2], [np.nan, -9, 1]]), "x.npy", counts=2, missing=[-9])
    assert data.codes.tolist() == [[0, 1], [0, 1], [-1, -1]]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npz", np.savez_compressed),
        ("x.mat", lambda path, **arrays: scipy.io.savemat(path, arrays, do_compression=True)),
        ("x.mat", save_matlab_hdf5),
    ],
)
def test_files_of_several_arrays(tmp_path, name, save):
    save(path := tmp_path / name, spikes=BITS, times=np.arange(12.0)[None])
    assert ts.read(path).codes.tolist() == BITS.tolist()
    save(path, spikes=BITS, trials=TRIALS)
    with pytest.raises(ValueError, match=r"variable=.*'trials' of shape \(3, 4, 6\)"):
        ts.read(path)
    assert ts.read(path, variable="trials", site_axis=1).codes[1].tolist() == [*TRIALS[0, :, 1]]
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(ValueError, match=name):
        ts.read(path, variable="trials", site_axis=1)


def test_sparse_matrices(tmp_path):
    matrix = scipy.sparse.csc_matrix(BITS.astype(float))
    scipy.sparse.save_npz(tmp_path / "x.npz", matrix)
    scipy.io.savemat(tmp_path / "x.mat", {"spikes": matrix})
    for name in ("x.npz", "x.mat"):
        assert ts.read(tmp_path / name).codes.tolist() == BITS.tolist()


def test_sparse_indices_out_of_range_are_refused(tmp_path):
    parts = {"format": "csr", "shape": (1, 2), "data": [1], "indices": [10**9], "indptr": [0, 1]}
    np.savez(tmp_path / "x.npz", **parts)
    with pytest.raises(ValueError, match="ind"):
        ts.read(tmp_path / "x.npz")


def test_parquet(tmp_path):
    pain = pd.Categorical(["low", "high", None, "low"], ["low", "mid", "high"], ordered=True)
    frame = pd.DataFrame(
        {"cough": ["Yes", "no", "?", "yes"], "pain": pain, "ok": [True, False, True, None]},
        index=[*"abcd"],
    ).assign(ward=[7, 7, 8, 8])
    frame.to_parquet(path := tmp_path / "x.parquet")
    data = ts.read(path, groups="ward")
    assert data.names == ("cough", "pain", "ok")
    assert data.codes.tolist() == [[1, 0, 1], [0, 2, 0], [-1, -1, 1], [1, 0, -1]]
    assert data.groups.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.array([[{}]]), allow_pickle=True), "never loaded"),
        (claiming((10**6, 10**6)), "not a whole NumPy array"),
        (npy(BITS)[:-8], "not a whole NumPy array"),
        (npy(np.arange(4)), "not a table"),
        (npy(np.zeros((0, 3))), "no rows"),
        (npy(BITS * 0.3), "column '0' looks continuous"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_get_a_message(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, "x.npy")


def test_an_archive_member_that_claims_too_much(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", claiming((10**6, 10**6)))
    with pytest.raises(ValueError, match="claims the shape"):
        ts.read(path)


def test_retina(shared):
    path = shared / "data/retina/bint_fishmovie32_100.mat"
    data = ts.read(path, site_axis=1, columns=":20")
    assert (data.shape, int(data.groups.max())) == ((297 * 953, 20), 296)
    assert (data.codes[953:1906].numpy() == scipy.io.loadmat(path)["bint"][1, :20].T).all()


def test_a_stack_of_adjacency_matrices_is_read_as_networks(read):
    model = ts.ERGM(6, {"edges": 0.0})
    graphs = ts.sample(model, 4, rng=0)
    assert np.array_equal(model.decode(model.encode(read(npy(graphs), "a.npy")).codes), graphs)
    assert read(npy(graphs), "a.npy", site_axis=2).shape == (24, 6)


def test_chosen_columns_of_an_array_say_where_they_came_from(read):
    data = read(npy(TRIALS), "trials.npy", site_axis=1, columns="2:4")
    assert data.names == ("0", "1")
    assert "the columns 2, 3 are numbered afresh from 0" in data.notes
    assert not read(npy(BITS), "bits.npy", columns=":3").notes
