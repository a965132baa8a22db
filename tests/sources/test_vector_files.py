"""However vectors are saved, they give the same rows and the same model, or a message that names the cause."""

import gc
import pickle
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from test_layouts import shrink_limits

import samples
from pcs_dask import InputError, open_store
from pcs_dask.engine.session import Session
from pcs_dask.stages.inputs import get_vectors
from results import select_all_rows


def write_hdf5(path, rows, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("deep/features", data=rows, **options)


def write_mat73(path, rows, **options):
    """Lay the file out as MATLAB's `save -v7.3` does."""
    with h5py.File(path, "w", userblock_size=512) as file:
        if sparse.issparse(rows):
            node = file.create_group("X")
            node["data"], node["ir"], node["jc"] = rows.data, rows.indices.astype("u8"), rows.indptr.astype("u8")
            node.attrs["MATLAB_sparse"] = np.uint64(rows.shape[0])
        else:
            node = file.create_dataset("X", data=rows.T, **options)
        node.attrs["MATLAB_class"] = np.bytes_("double")
        file["names"], file["#refs#/a"] = np.ones((9, 5), "u2"), np.ones((3, 3))
        file["names"].attrs["MATLAB_class"] = np.bytes_("char")
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_parquet(path, rows, fixed=False, group_rows=None, **columns):
    lists = pa.FixedSizeListArray.from_arrays(to_native_dtype(rows).ravel(), rows.shape[1])
    lists = lists if fixed else lists.cast(pa.list_(lists.type.value_type))
    pq.write_table(pa.table({"embedding": lists, **columns}), path, row_group_size=group_rows)


def write_parts(directory, rows, write, suffix, count=11):
    Path(directory).mkdir()
    Path(directory, "_SUCCESS").touch()
    for number, part in enumerate(np.array_split(rows, count)):
        write(Path(directory, f"part-{number}{suffix}"), part)


def to_native_dtype(rows):
    return rows.astype(np.float32 if rows.dtype.str[1:] == "f2" else rows.dtype.newbyteorder("="))


def get_third_of_shape(rows):
    return tuple(-(-side // 3) for side in rows.shape)


FORMS = {
    "c.npy": np.save,
    "fortran.npy": lambda path, rows: np.save(path, np.asfortranarray(rows)),
    "plain.npz": lambda path, rows: np.savez(path, x=rows),
    "packed.npz": lambda path, rows: np.savez_compressed(path, x=np.asfortranarray(rows)),
    "csr.npz": lambda path, rows: sparse.save_npz(path, sparse.csr_array(to_native_dtype(rows))),
    "csc.npz": lambda path, rows: sparse.save_npz(path, sparse.csc_matrix(to_native_dtype(rows)), compressed=False),
    "coo.npz": lambda path, rows: sparse.save_npz(path, sparse.coo_array(to_native_dtype(rows))),
    "plain.h5": write_hdf5,
    "chunked.hdf5": lambda path, rows: write_hdf5(path, rows, chunks=get_third_of_shape(rows), compression="gzip"),
    "v6.mat": lambda path, rows: scipy.io.savemat(path, {"note": "text", "X": to_native_dtype(rows)}),
    "v7.mat": lambda path, rows: scipy.io.savemat(
        path, {"s": {"note": "a", "X": to_native_dtype(rows)}}, do_compression=True
    ),
    "sparse.mat": lambda path, rows: scipy.io.savemat(
        path, {"X": sparse.csc_array(rows.astype(float))}, do_compression=True
    ),
    "v73.mat": write_mat73,
    "packed73.mat": lambda path, rows: write_mat73(path, rows, chunks=get_third_of_shape(rows.T), compression="gzip"),
    "sparse73.mat": lambda path, rows: write_mat73(path, sparse.csc_array(rows.astype(float))),
    "lists.parquet": write_parquet,
    "groups.parquet": lambda path, rows: write_parquet(path, rows, fixed=True, group_rows=7),
    "wide.parquet": lambda path, rows: (
        pd.DataFrame(to_native_dtype(rows)).add_prefix("f").to_parquet(path, row_group_size=25)
    ),
}
DIRECTORIES = {
    "npy parts": lambda path, rows: write_parts(path, rows, np.save, ".npy"),
    "mat parts": lambda path, rows: write_parts(path, rows, FORMS["v7.mat"], ".mat"),
    "parts.parquet": lambda path, rows: write_parts(path, rows, write_parquet, ".parquet"),
    "pooled.npy": lambda path, rows: np.save(path, rows[:, :, None, None]),
    "pooled.h5": lambda path, rows: write_hdf5(path, rows[:, None], compression="lzf"),
}


def read_vectors(path, selection=slice(None), **options):
    """Return the ids and rows as a worker would get them."""
    with Session() as session:
        source = select_all_rows(path, session, **options)
        rows = get_vectors(source[selection], session)
        return source.catalog.ids.to_pylist(), pickle.loads(pickle.dumps(rows)).load()


def test_every_form_gives_the_same_model(cli):
    rows, labels = samples.concepts()
    np.save("labels.npy", labels)
    samples.write_zarr("x.zarr", rows)
    samples.write_zarr("columns.zarr", rows.T)
    np.save("columns.npy", rows.T.astype(">f8"))
    for name, write in (FORMS | DIRECTORIES).items():
        write(name, rows)
    sources = [[name] for name in ("x.zarr", "npy parts/part-*.npy", *FORMS, *DIRECTORIES)]
    lineages = set()
    for number, source in enumerate([*sources, ["columns.zarr", "--transpose"], ["columns.npy", "--transpose"]]):
        cli("train", *source[:1], f"model{number}", *source[1:], "--labels", "labels.npy", "--C", 1)
        lineages.add(cli("status", f"model{number}")["lineage"])
    assert len(lineages) == 1


@settings(max_examples=100)
@given(
    form=st.sampled_from(list(FORMS)),
    shape=st.tuples(st.integers(2, 40), st.integers(2, 40)),
    dtype=st.sampled_from(["<f4", ">f8", "<f2", "u1", ">i2", "<i8", "?"]),
    transpose=st.booleans(),
    buffer_bytes=st.sampled_from([64, 200, 2**20]),
    step=st.sampled_from([1, 3, 17]),
)
def test_any_file_gives_the_rows_that_were_saved(tmp_path_factory, form, shape, dtype, transpose, buffer_bytes, step):
    rows = np.random.default_rng(0).integers(-100, 200, shape).clip(0).astype(dtype)
    rows[0, 0] = 1
    FORMS[form](path := tmp_path_factory.mktemp("form") / form, rows.T if transpose else rows)
    with pytest.MonkeyPatch.context() as patch:
        shrink_limits(patch, buffer_bytes)
        assert_array_equal(read_vectors(path, slice(1, None, step), transpose=transpose)[1], rows[1::step])


@settings(max_examples=120)
@given(form=st.sampled_from(list(FORMS)), kept=st.floats(0, 0.999))
def test_a_file_that_was_cut_short_is_refused(tmp_path_factory, form, kept):
    FORMS[form](path := tmp_path_factory.mktemp("cut") / form, samples.vectors(20, 8))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=form):
        read_vectors(path)


@pytest.mark.parametrize("form", ["packed.npz", "v7.mat", "chunked.hdf5"])
def test_a_flipped_bit_in_compressed_values_is_caught(tmp_path, form):
    FORMS[form](tmp_path / form, samples.vectors())
    samples.flip_bit(tmp_path / form, 0.7)
    with pytest.raises(InputError, match="damaged"):
        read_vectors(tmp_path / form)


@pytest.mark.parametrize("form", ["c.npy", "fortran.npy", "v7.mat", "lists.parquet"])
def test_large_files_are_not_loaded_whole(cli, monkeypatch, tmp_path, form):
    rows = samples.vectors(1000, 4000).round()
    FORMS[form](f"warm-{form}", rows[:9])
    cli("reduce", f"warm-{form}", "warmed.zarr", "--dims", 40)
    FORMS[form](form, rows)
    shrink_limits(monkeypatch, 2**17)
    monkeypatch.setattr("pcs_dask.sources.vectors.formats.raw.PAGE_BYTES", 1024)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    tracemalloc.start()
    cli("reduce", form, "y.zarr", "--dims", 40, "--workers", 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 2
    gc.collect()
    assert not list(Path(tempfile.tempdir).iterdir())


def test_a_worker_on_another_machine_unpacks_its_own_copy(tmp_path, monkeypatch):
    shrink_limits(monkeypatch, 200)
    np.savez_compressed(tmp_path / "x.npz", samples.vectors())
    with Session() as session:
        sent = pickle.dumps(select_all_rows(tmp_path / "x.npz", session).rows)
    gc.collect()  # The driver's directory is gone.
    assert_array_equal(pickle.loads(sent).load(), samples.vectors())


def test_every_form_can_be_read_from_a_url(tmp_path):
    for name, write in (FORMS | DIRECTORIES).items():
        write(tmp_path / name, samples.vectors())
    fsspec.filesystem("memory").put(str(tmp_path), "/forms", recursive=True)
    for name in (*FORMS, *DIRECTORIES, "npy parts/*.npy", "npy*/part-*.npy"):
        assert_array_equal(read_vectors(f"memory://forms/{name}")[1], samples.vectors())


@pytest.mark.parametrize("shape", [(-1,), (1, -1), (-1, 1), (1, -1, 1, 1)])
@pytest.mark.parametrize("form", ["c.npy", "v7.mat"])
def test_files_of_one_vector_are_named_by_their_stems(tmp_path, form, shape):
    directory, rows, suffix = tmp_path / "run [2]", samples.vectors(4), Path(form).suffix
    names = ["000005", "a/img2.jpg", "a/img10.jpg", "b/img2.jpg"]
    for name, row in zip(names, rows, strict=True):
        (path := directory / f"{name}{suffix}").parent.mkdir(parents=True, exist_ok=True)
        FORMS[form](path, row.reshape(shape))
    (directory / f"._000005{suffix}").write_text("macOS")
    for path in (directory, directory / f"**/*{suffix}"):
        ids, values = read_vectors(path)
        assert ids == names
        assert_array_equal(values, rows)


def test_a_directory_of_vectors_is_kept_up_to_date(cli):
    rows, labels = samples.concepts(count=1)
    paths = [Path("x", ["cat", "dog"][label], f"{row}.npy") for row, (label,) in enumerate(labels)]
    for path, row in zip(paths, rows, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, row)
    assert list(cli("run", "x", "x/out", "--dims", 30, "--C", 1)["ap"]) == ["cat", "dog"]
    np.save("x/cat/0-new.npy", rows[0] / 2)
    np.save(paths[1], rows[1] * 2)
    paths[2].unlink()
    assert cli("status", "x/out")["pending"] == 3
    result = cli("run", "x", "x/out")
    assert [result[name] for name in ("new_rows", "changed_rows", "removed_rows")] == [1, 1, 1]
    assert cli("verify", "x/out")["rows_recomputed"] == 8
    assert cli("predict", "x/out/model", paths[5])["predictions"][0]["id"] == "5"
    np.save("x/cat/nan.npy", rows[0] * np.nan)
    assert "cat/nan.npy" in cli.refuses("run", "x", "x/out")
    np.save("x/cat/nan.npy", rows[0, :9])
    assert "nan.npy has 9 values" in cli.refuses("run", "x", "x/out")


def test_parts_that_arrive_or_change_are_the_only_work(cli):
    rows = samples.vectors(132)
    write_parts("x", rows[:110], np.save, ".npy")
    cli("reduce", "x/*.npy", "y.zarr", "--dims", 20)
    np.save("x/part-11.npy", rows[110:])
    rows[33] = 1
    np.save("x/part-3.npy", rows[30:40])
    assert cli("status", "y.zarr")["pending"] == 32
    result = cli("reduce", "x/*.npy", "y.zarr")
    assert (result["new_rows"], result["changed_rows"], result["computed_rows"]) == (22, 1, 23)
    np.save("whole.npy", rows)
    cli("reduce", "whole.npy", "fresh.zarr", "--like", "y.zarr")
    assert_array_equal(open_store("y.zarr").vectors, open_store("fresh.zarr").vectors)
    Path("x/part-3.npy").unlink()
    assert "shrunk" in cli.refuses("reduce", "x/*.npy", "y.zarr")
    np.save("x/labels.npy", np.ones((132, 3)))
    assert "with a glob" in cli.refuses("sparsity", "x")


def test_another_key_or_orientation_never_mixes_with_stored_rows(cli):
    square = samples.vectors(40, 40)
    np.savez("x.npz", a=square)
    cli("reduce", "x.npz", "y.zarr")
    np.savez("x.npz", a=square, b=square + 1)
    assert "a (40, 40), b (40, 40)" in cli.refuses("reduce", "x.npz", "y.zarr")
    assert "--key b holds other data" in cli.refuses("reduce", "x.npz", "y.zarr", "--key", "b")
    assert cli("reduce", "x.npz", "y.zarr", "--key", "a")["computed_rows"] == 0
    assert "without --transpose" in cli.refuses("reduce", "x.npz", "y.zarr", "--transpose")
    cli("reduce", "x.npz", "y.zarr", "--key", "b", "--transpose", "--overwrite")
    assert cli("reduce", "x.npz", "y.zarr")["computed_rows"] == 0
    assert_array_equal(open_store("y.zarr").vectors, square.T + 1)
    assert cli("verify", "y.zarr")["rows_recomputed"] == 8


def test_a_run_without_a_store_redoes_its_tags_when_transposed(cli):
    rows, labels = samples.concepts(64, 64)
    np.save("x.npy", rows)
    np.save("y.npy", labels)
    cli("run", "x.npy", "out", "--dims", "none", "--labels", "y.npy", "--C", 1)
    assert "without --transpose" in cli.refuses("run", "x.npy", "out", "--transpose")
    result = cli("run", "x.npy", "out", "--transpose", "--overwrite")
    assert (result["retrained"], result["stages"]["tag"]["computed_rows"]) == (True, 64)


def test_ids_and_splits_come_from_parquet_columns(cli):
    rows, ids = samples.vectors(), [f"{row:06d}" for row in range(60)]
    Path("x").mkdir()
    write_parquet("x/b.parquet", rows[:40], id=ids[:40], split=["Train"] * 40, tokens=[[1, 2]] * 40)
    cli("reduce", "x", "y.zarr")
    write_parquet("x/a.parquet", rows[40:], id=ids[40:], split=["test"] * 20)
    assert cli("reduce", "x", "y.zarr")["computed_rows"] == 20
    store = open_store("y.zarr")
    assert (store.ids, store.splits) == (ids, ["train"] * 40 + ["test"] * 20)
    assert_array_equal(store.vectors, rows)
    shutil.copy("x/a.parquet", "x/c.parquet")
    assert "'000040' more than once" in cli.refuses("reduce", "x", "y.zarr")


@pytest.mark.parametrize("name", ["{}/0.npy", "{}-00000.npy", "split={}/0.npy"])
def test_the_names_of_parts_give_splits(cli, name):
    for split, count in {"train": 3, "test": 2}.items():
        (path := Path("x", name.format(split))).parent.mkdir(parents=True, exist_ok=True)
        np.save(path, samples.vectors(count))
    cli("reduce", "x", "y.zarr")
    assert open_store("y.zarr").splits == ["test"] * 2 + ["train"] * 3


def test_labels_that_fit_the_columns_suggest_transposing(cli):
    rows, labels = samples.concepts()
    np.save("x.npy", rows.T)
    np.save("y.npy", labels)
    assert "pass --transpose" in cli.refuses("train", "x.npy", "model", "--labels", "y.npy")


def test_a_long_stream_is_copied_only_to_be_read_often(tmp_path, monkeypatch):
    shrink_limits(monkeypatch, 400)
    write_parquet(tmp_path / "x.parquet", samples.vectors())
    with Session() as session:
        selection = select_all_rows(tmp_path / "x.parquet", session)
        once, often = (get_vectors(selection, session, flag) for flag in (False, True))
        assert (once.row_group, often.row_group) == (60, 1)
        assert_array_equal(often.load(), samples.vectors())


def test_ids_come_from_an_index_from_text_beside_the_matrix_or_from_a_file(cli):
    rows, ids = samples.vectors(3), ["000005", "NA", "café.jpg"]
    pd.DataFrame({"vector": list(rows)}, index=ids).to_parquet("x.parquet")
    np.savez("x.npz", features=rows, labels=[0, 1, 0], filenames=ids)
    with h5py.File("x.h5", "w") as file:
        file["features"], file["ids"] = rows.T, ids
    np.save("x.npy", rows)
    np.save("ids.npy", ids)
    for name, options in {
        "x.parquet": {},
        "x.npz": {},
        "x.h5": {"transpose": True},
        "x.npy": {"ids": "ids.npy"},
    }.items():
        assert read_vectors(name, **options)[0] == ids


def test_null_and_ragged_embeddings(cli):
    pq.write_table(pa.table({"e": [None, [1.0, 2.0], [3.0, None], [4.0, 5.0]]}), "nulls.parquet")
    assert "--skip-nan" in cli.refuses("reduce", "nulls.parquet", "y.zarr")
    cli("reduce", "nulls.parquet", "y.zarr", "--skip-nan")
    assert_array_equal(open_store("y.zarr").vectors, [[1, 2], [4, 5]])
    pq.write_table(pa.table({"e": [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]}), "ragged.parquet")
    assert "row 1 of ragged.parquet has 1 values" in cli.refuses("sparsity", "ragged.parquet")


def test_hdf5_rows_that_were_never_written_are_not_zeros(cli):
    rows = samples.vectors()
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", rows.shape, "f4", chunks=(8, 96))[:20] = rows[:20]
    assert cli("reduce", "x.h5", "y.zarr")["waiting_rows"] == 40
    with h5py.File("x.h5", "a") as file:
        file["x"][40:] = rows[40:]
    assert "--allow-missing-chunks" in cli.refuses("reduce", "x.h5", "y.zarr")
    with h5py.File("x.h5", "a") as file:
        file["x"][20:40] = rows[20:40]
    assert cli("reduce", "x.h5", "y.zarr")["new_rows"] == 40
    assert_array_equal(open_store("y.zarr").vectors, rows)


def test_other_files_that_an_hdf5_file_names_are_never_read(cli):
    write_hdf5("other.h5", rows := samples.vectors())
    layout = h5py.VirtualLayout(rows.shape, "f4")
    layout[:] = h5py.VirtualSource("other.h5", "deep/features", rows.shape)
    with h5py.File("x.h5", "w") as file:
        file["link"] = h5py.ExternalLink("other.h5", "deep/features")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("stored", (4, 4), "u1", external=[("other.h5", 0, 16)])
    assert "has no array 'link'" in cli.refuses("sparsity", "x.h5", "--key", "link")
    for key in ("virtual", "stored"):
        assert "never followed" in cli.refuses("sparsity", "x.h5", "--key", key)


class PickleWithSideEffect:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("x.npy", lambda path: np.save(path, np.array([[PickleWithSideEffect()] * 2] * 2)), "pickle"),
        ("x.npz", lambda path: np.savez(path, x=PickleWithSideEffect()), "pickle"),
        ("x.pkl", lambda path: Path(path).write_bytes(pickle.dumps(PickleWithSideEffect())), "pickle"),
        ("x.npy", lambda path: Path(path).write_bytes(pickle.dumps(PickleWithSideEffect())), "cannot read"),
        ("x.npy", lambda path: np.save(path, np.ones((2, 3, 4))), "two dimensions"),
        ("x.npy", lambda path: np.save(path, np.ones((0, 3))), "empty"),
        ("x.npy", lambda path: np.save(path, np.ones((2, 3), complex)), "real numbers"),
        ("x.mat", lambda path: scipy.io.savemat(path, {"X": np.ones((2, 3), complex)}), "real numbers"),
        ("x.mat", lambda path: Path(path).write_text("# Created by Octave"), "-v7"),
        ("x.npz", lambda path: sparse.save_npz(path, sparse.csr_array((2, 2**40))), "the limit is 16,777,216"),
        ("x.npz", lambda path: sparse.save_npz(path, sparse.csr_array(([1], [7], [0, 1, 1]), (2, 3))), "damaged"),
        ("x.parquet", lambda path: pq.write_table(pa.table({"a": ["1,2"]}), path), "lists of numbers"),
        ("x.parquet", lambda path: write_parquet(path, np.eye(2), other=[[1.0], [2.0]]), "--key"),
        ("x.parquet", lambda path: write_parquet(path, np.eye(2), id=["a", None]), "row 1 of x.parquet has no id"),
    ],
)
def test_what_is_not_vectors_is_refused(cli, name, write, message):
    write(name)
    assert message in cli.refuses("sparsity", name)
    assert not Path("sprung").exists()
