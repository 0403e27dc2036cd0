import gzip
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torchstein as ts
from torchstein.files.reading import _SIGNATURES

quick = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])

NAMES = ("cough", "fièvre", "pain level", "score")
STATES = (("no", "yes"), ("false", "true"), ("mild", "none", "severe"), (1, 2, 3))
CODES = np.random.default_rng(0).integers(0, [2, 2, 3, 3], (30, 4))
CODES[3, 0] = CODES[7] = -1
CELLS = [["NA" if c < 0 else str(STATES[k][c]) for k, c in enumerate(row)] for row in CODES]


def table(separator=",", *, header=NAMES, spell=lambda cell, row: cell, end="\n"):
    rows = [[spell(cell, k) for cell in row] for k, row in enumerate(CELLS)]
    return "".join(separator.join(row) + end for row in [header, *rows] if row)


def with_ids(name, ids):
    lines = table().splitlines()
    return "\n".join(f"{label},{line}" for label, line in zip([name, *ids], lines, strict=True))


def described(*lines):
    return table().replace("\n", "\n".join(["", *lines, ""]), 1)


QUESTIONS = 'Do you cough?,Is it a fever?,"How bad, if at all, is it?",What was the score?'
SAME_TABLE = {
    "plain": table(),
    "semicolons": table(";"),
    "tabs": table("\t"),
    "bars": table("|"),
    "spaces": table("  ", header=[f'"{name}"' for name in NAMES]),
    "byte-order mark": table().encode("utf-8-sig"),
    "utf-16": table("\t").encode("utf-16"),
    "utf-16 without a mark": table().encode("utf-16-le"),
    "utf-16 big-endian": table().encode("utf-16-be"),
    "windows": table(end="\r\n").encode("cp1252"),
    "old mac": table(end="\r"),
    "gzip": gzip.compress(table().encode()),
    "blank lines": "\n\n" + table(end="\n \n\n"),
    "blank spreadsheet rows": table(end="\n,,,\n"),
    "padded": table(" , ", end=" \n"),
    "quoted": table(spell=lambda cell, row: f'"{cell}"'),
    "mixed case": table(spell=lambda cell, row: (cell, cell.upper(), cell.title())[row % 3]),
    "initials": table(spell=lambda cell, row: cell[0] if row % 2 and cell in STATES[0] else cell),
    "decimals": table(";", spell=lambda cell, row: cell + ",0" if cell.isdigit() else cell),
    "question marks": table().replace("NA", "?"),
    "dots": table().replace("NA,NA,NA,NA", "?,?,?,?").replace("NA", "."),
    "empty cells": table().replace("NA", ""),
    "title": "Symptoms\n" + table(),
    "title with a comma": "Symptoms, March 2020\n\n" + table(),
    "title as wide as the table": "Symptoms, ward 3, March, 2020\n" + table(),
    "title in a sheet": "Symptoms;;;\n;;;\n" + table(";"),
    "comments": "# exported\n# by hand, twice\n" + table(),
    "separator hint": "sep=;\n" + table(";"),
    "units": described("yes/no,yes/no,,points"),
    "units with names of their own": described("a/b,c/d,(level),(points)"),
    "questions": "Symptoms\n" + described(QUESTIONS),
    "questions first": f"{QUESTIONS}\n{table()}",
    "Qualtrics": described(QUESTIONS, ",".join(f'"{{""ImportId"":""QID{k}""}}"' for k in "1234")),
    "questions and a trailing separator": described(QUESTIONS).replace("\n", ",\n"),
    "trailing separator": table(end=",\n"),
    "row numbers": with_ids("", range(30)),
    "named IDs": with_ids("Patient ID", range(930, 900, -1)),
    "shuffled codes": with_ids("code", [f"p{7 * k % 30}" for k in range(30)]),
    "row names from R": with_ids("", range(1, 31))[1:],
}


@pytest.mark.parametrize("content", SAME_TABLE.values(), ids=SAME_TABLE)
def test_every_way_to_save_a_table_gives_the_same_codes(read, content):
    data = read(content)
    assert data.names == NAMES
    assert data.codes.tolist() == CODES.tolist()
    assert data.groups is None


@pytest.mark.parametrize("title", ["", "Symptoms\n", "Symptoms, March 2020\n", "Symptoms,,,\n"])
def test_a_table_without_a_header_keeps_its_first_row(read, title):
    assert read(title + table(header=None)).codes.tolist() == CODES.tolist()


@pytest.mark.parametrize(
    ("first", "codes"),
    [("?,?,?", [-1, -1, -1]), ("y,y,y", [1, 1, 1]), ("Y,?,n", [1, -1, 0]), ("y,,", [1, -1, -1])],
)
def test_an_unusual_first_row_is_still_data(read, first, codes):
    assert read(f"{first}\n" + "n,n,n\n" * 20).codes[0].tolist() == codes


def test_a_second_header_is_noted_or_else_refused(read):
    body = "agree,unsure\ndisagree,agree\n" * 12
    assert read("a,b\n(scale),(scale)\n" + body).notes == (
        "line 2 describes the columns, and is not a row",
    )
    with pytest.raises(ValueError, match=r"'refused'.*second header.*keep="):
        read("a,b\nrefused,refused\n" + body)
    assert len(read("a,b\nrefused,refused\n" + body, keep="refused")) == 25


def test_a_rare_label_in_the_first_row_does_not_make_it_a_header(read):
    assert len(read("green,y,n\n" + "red,n,y\nblue,y,n\n" * 10)) == 21


@pytest.mark.parametrize("header", ["0,1,2", "1,2,3", "2001,2002,2003", "x,y,z", "# a,b,c"])
def test_headers_of_numbers_and_letters(read, header):
    data = read(f"{header}\n" + "0,1,1\n1,0,0\n" * 10)
    assert len(data) == 20
    assert data.names == tuple(header.removeprefix("# ").split(","))


def test_a_frame_saved_by_pandas_without_names(read):
    bits = np.clip(CODES[:, :2], 0, 1)
    assert read(pd.DataFrame(bits).to_csv()).codes.tolist() == bits.tolist()


def test_an_unclear_first_row_is_a_question(read):
    content = "cat,red\ndog,blue\nowl,pink\n"
    with pytest.raises(ValueError, match="header=True or header=False"):
        read(content)
    assert [len(read(content, header=header)) for header in (True, False)] == [2, 3]


@quick
@given(
    st.integers(1, 6).flatmap(
        lambda d: st.lists(st.lists(st.integers(-1, 1), min_size=d, max_size=d), min_size=1)
    ),
    st.sampled_from([("0", "1"), ("-1", "1"), ("n", "y"), ("No", "Yes"), ("FALSE", "TRUE")]),
    st.sampled_from([",", ";", "\t", " "]),
    st.booleans(),
    st.booleans(),
)
def test_any_binary_table_reads_back(read, rows, labels, separator, named, titled):
    rows = [*rows, [0] * len(rows[0])]
    names = [f"item{k}" for k in range(len(rows[0]))]
    lines = [separator.join((*labels, "NA")[code] for code in row) for row in rows]
    data = read(
        "\n".join(["Survey"] * (titled and named) + [separator.join(names)] * named + lines)
    )
    assert data.codes.tolist() == rows
    assert (list(data.names) == names) == named


@quick
@given(st.text('01ab,;\t "\n\r#-.?', max_size=40) | st.binary(max_size=40))
def test_any_bytes_give_data_or_a_message(write, content):
    try:
        data = ts.read(write(content))
    except ValueError as error:
        # Only a file that begins as another format may be called damaged.
        signs = (rb"\x1f\x8b", *_SIGNATURES.values())
        other_format = isinstance(content, bytes) and any(re.match(s, content) for s in signs)
        assert error.__cause__ is None or other_format  # noqa: PT017
    else:
        assert data.codes.shape == data.shape
        assert all(int(c.max()) < len(s) for c, s in zip(data.codes.T, data.states, strict=True))


def test_undelimited_bits(read):
    assert read("Votes in 1994\n010\r\n1?0\r\n001\r\n").codes.tolist() == [
        [0, 1, 0],
        [1, -1, 0],
        [0, 0, 1],
    ]
    assert read("SCOTUS\n010\n110\n001\n").shape == (3, 3)
    assert read("10\n12\n10\n", separator=",").states == ((10, 12),)


def test_labels_that_look_like_marks(read):
    data = read("a,b,c\n" + "None,+,1\nMild,-,-\nNone,-,0\n" * 4)
    assert data.states == (("Mild", "None"), ("+", "-"), (0, 1))
    assert data.n_missing == 4
    assert read("a\nNA\nEU\nEU\n", states=["EU", "NA"], header=True).n_missing == 0
    assert read("a,b\n1,-99\n2,1\n-99.0,2\n", missing=-99).n_missing == 2


def test_genotypes_keep_their_case(read):
    assert read("g1,g2\n" + "AA,Bb\nAa,bb\naa,BB\n" * 4).states[0] == ("AA", "Aa", "aa")


def test_columns_by_name_position_and_slice(read):
    assert read(table(), columns=["Score", 0]).names == ("score", "cough")
    assert read(table(), columns="1:3").names == NAMES[1:3]
    assert read(table(), columns=slice(2, None), exclude=-1).names == NAMES[2:3]
    assert read(table(header=None), exclude="0").codes.tolist() == CODES[:, 1:].tolist()


def test_groups_counts_and_weights(read):
    content = "a,b,ward,times,share\n0,1,x,2,0.5\n1,1,y,0,1\n1,0,y,1,1.7\n"
    data = read(content, groups="ward", counts="times", weights="share")
    assert data.codes.tolist() == [[0, 1], [0, 1], [1, 0]]
    assert (data.groups.tolist(), data.weights.tolist()) == ([0, 0, 1], [0.5, 0.5, 1.7])


def test_a_column_of_counts_is_noticed(read):
    data = read("a,b,Freq\n0,0,7\n0,1,3\n1,0,0\n1,1,2\n")
    assert (data.shape, data.independent) == ((12, 2), True)
    assert "'Freq'" in repr(data)


def test_a_repeated_id_forms_groups(read):
    data = read("subject,a,b\n" + "".join(f"{k // 4 + 1},{k % 2},1\n" for k in range(12)))
    assert data.names == ("a", "b")
    assert data.groups.tolist() == [k // 4 for k in range(12)]


def test_items_are_not_taken_for_ids_or_counts(read):
    answers = np.random.default_rng(0).integers(1, 6, (40, 5))
    frame = pd.DataFrame(answers, columns=["ID_1", "ID_2", "self id", "n", "trial"])
    assert read(frame.to_csv(index=False)).codes.tolist() == (answers - 1).tolist()
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(12)[:, None], 4), axis=0)
    assert read(pd.DataFrame(ranks, columns=[*"abcd"]).to_csv(index=False)).shape == (12, 4)


def test_a_column_that_turns_continuous_late_stops_the_reading(read):
    with pytest.raises(ValueError, match="column 'b' has more different values"):
        read("a,b\n" + "0,1\n" * 1100 + "".join(f"1,0.{k}\n" for k in range(70_000)))


def test_many_labels_after_the_first_rows(read):
    late = "".join(f"a{k},b{k}\n" for k in range(200))
    data = read("x,y\n" + "a0,b0\n" * 1100 + late)
    assert np.asarray(data)[-200:].tolist() == [[f"a{k}", f"b{k}"] for k in range(200)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "empty"),
        ("\n \n", {}, "blank lines"),
        ("a,b\n", {}, "no rows"),
        ("a,b\nNA,NA\n", {}, "every value"),
        ("a,b\n0,1\n1,0\n1\n0,0\n", {}, "line 4 has 1 values"),
        ("a,b\n0,1\n1,0\n1,1,1\n0,0\n", {}, "line 4 has 3 values"),
        ("0,1\n0,1,1\n1,0,0\n1,1,1\n", {}, "line 1 has 2 values"),
        ('a,b\n0,1\n0,"1\n1,0\n0,0\n', {}, "quote on line 3 is never closed"),
        ("a,a\n0,1\n1,0\n", {}, "'a' is given to more than one"),
        ("a,bmi\n0,21.3\n1,25.9\n", {}, "'bmi' looks continuous"),
        (
            "a,b,age\n" + "".join(f"0,1,{20 + 7 * k % 40}\n" for k in range(90)),
            {},
            "'age' looks continuous",
        ),
        ("a,b\n0,1\n1,0\n0,oops\n", {}, "'b' holds 'oops' among numbers"),
        ("id,a\nx,0\ny,1\nTotal,1\n", {}, "line 4 holds 'Total'"),
        ("a,b\n0,1\n", {"columns": ["c"]}, "columns= names the column 'c'"),
        ("a,b\n0,1\n", {"exclude": ":"}, "no column is left"),
        ("a,b\n0,1.5\n", {"counts": "b"}, "column 'b': counts must be whole"),
        ("a,b\n0,1e30\n", {"counts": "b"}, "limit"),
        ("a,b\n0,x\n1,\n", {"groups": "b"}, "column 'b': groups has no value for row 1"),
        ("a,b\n0,1\n2,1\n", {"states": (0, 1)}, "column 'a' holds"),
        ("a,b\n0,1\n", {"site_axis": 0}, "site_axis= has no meaning"),
        ("a,b\n0,1\n", {"encoding": "morse"}, "not a text encoding"),
        ("a,b\n0,1\n", {"format": "morse"}, "format= must be one of"),
        ("MARKOV\n1\n2\n0\n", {}, "ts.load"),
    ],
)
def test_bad_tables_get_a_message(read, content, options, message):
    with pytest.raises(ValueError, match=rf"table\.csv: .*{message}"):
        read(content, **options)


def test_workbooks(tmp_path):
    frame = pd.read_csv(io.StringIO(table()), keep_default_na=False, na_values=["NA"])
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Collected in March"]}).to_excel(book, index=False)
        frame.to_excel(book, sheet_name="March", startrow=2, startcol=1)
        book.sheets["March"]["A1"] = "Symptoms"
    data = ts.read(path)
    assert (data.names, data.codes.tolist()) == (NAMES, CODES.tolist())

    with pd.ExcelWriter(path, mode="a") as book:
        frame[:5].to_excel(book, sheet_name="April", index=False)
    with pytest.raises(ValueError, match=r"variable=.*'March', 'April'"):
        ts.read(path)
    assert len(ts.read(path, variable="April")) == 5


@pytest.mark.parametrize(
    ("path", "shape", "n_missing", "first_name"),
    [
        ("adhd/adhd.csv", (355, 19), 0, "group"),
        ("house_votes/house-votes-84.data", (435, 17), 392, "0"),
        ("lsat6/lsat6.csv", (1000, 5), 0, "Q1"),
        ("nltcs/nltcs.test.data", (3236, 16), 0, "0"),
        ("scotus/SCOTUS_n9_N895_Data.dat", (895, 9), 0, "0"),
        ("wenchuan/wenchuan.csv", (362, 17), 22, "intrusion"),
        ("florentine/flo.csv", (16, 16), 0, "Acciaiuoli"),
        ("lazega/ELwork36.dat", (36, 36), 0, "0"),
    ],
)
def test_public_tables(shared, path, shape, n_missing, first_name):
    data = ts.read(shared / "data" / path)
    assert (data.shape, data.n_missing, data.names[0]) == (shape, n_missing, first_name)


@pytest.mark.parametrize("header", ["1,2,3", "1,2,3,4,5", "1,2,4,5", "2,3,4,5"])
@pytest.mark.parametrize("n_rows", [50, 900])
def test_item_numbers_above_answers_are_a_question(read, header, n_rows):
    answers = np.random.default_rng(0).integers(1, 6, (n_rows, header.count(",") + 1))
    content = pd.DataFrame(answers, columns=header.split(",")).to_csv(index=False)
    with pytest.raises(ValueError, match="header=True or header=False"):
        read(content)
    assert len(read(content, header=True)) == n_rows


def test_codes_and_tick_boxes_in_a_file(read):
    content = "a,b\n" + "1,x\n2,\n3,x\n2,\n1,\n99,x\n" * 5
    with pytest.raises(ValueError, match=r"missing=\[99\]"):
        read(content)
    with pytest.raises(ValueError, match="ticks=True"):
        read(content, keep="99")
    data = read(content, missing=99, ticks=True)
    assert data.codes[:6].T.tolist() == [[0, 1, 2, 1, 0, -1], [1, 0, 1, 0, 0, 1]]


def test_a_model_takes_a_mark_as_its_state_of_that_name(read):
    states = [["EU", "NA", "SA"], ["None", "yes"]]
    model = ts.FactorGraph([3, 2], [], names=["region", "aid"], states=states)
    content = "aid,region\n" + "yes,EU\nNone,NA\nNA,SA\nyes,\n" * 3
    codes = [[0, 1], [1, 0], [2, -1], [-1, 1]]
    data = read(content)
    assert model.encode(data).codes.tolist() == codes * 3
    assert model.encode(data.take([1, 3])).codes.tolist() == codes[1::2]
    assert model.encode(read(content, missing="NA")).codes[1].tolist() == [-1, 0]
    assert read(content, columns="region", keep="NA").states == (("EU", "NA", "SA"),)


def test_a_row_without_a_tick_is_kept(read):
    data = read("a,b,c\n,,\n1,,1\n,,\n,1,\n,,\n", ticks=True, exclude="c")
    assert data.codes.tolist() == [[0, 0], [1, 0], [0, 0], [0, 1], [0, 0]]


def test_row_names_do_not_make_a_table_of_counts(read):
    content = "rownames,count,spray\n" + "".join(f"{k},{k % 5},{'AB'[k % 2]}\n" for k in range(30))
    assert read(content).shape == (30, 2)


def test_counts_with_marks_between_their_thousands(read):
    assert len(read('a,b,Freq\n0,0,"1,114"\n0,1,2 000\n1,0,9\n1,1,"1,000"\n')) == 4123


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("1,1,", "column 'Freq'"),
        ("1,1,#DIV/0!", "column 'Freq'"),
        ("Total,,61", "line 5 .*'Total'"),
    ],
)
def test_a_flaw_in_a_table_of_counts_is_named(read, last, message):
    with pytest.raises(ValueError, match=message):
        read(f"a,b,Freq\n0,0,40\n0,1,12\n1,0,9\n{last}\n")


def test_a_stray_nul_does_not_make_a_file_utf_16(read):
    with pytest.raises(ValueError, match="encoding="):
        read("from,to\nAnn\0,Di\nBo,Eddy\n")


@pytest.mark.parametrize(
    "options", [{"columns": ["a", "b"]}, {"exclude": "c"}, {"covariates": "c"}, {"groups": "c"}]
)
def test_counts_are_found_whichever_columns_are_sites(read, options):
    lines = (f"{a},{b},{c},{5 + a}\n" for a in (0, 1) for b in (0, 1) for c in "xy")
    assert read("a,b,c,Freq\n" + "".join(lines), **options).shape == (44, 2)


def test_chosen_sites_are_not_counted_by_what_may_be_an_answer(read):
    rng = np.random.default_rng(0)
    survey = pd.DataFrame(rng.integers(1, 6, (60, 12))).add_prefix("q")
    content = survey.assign(n=rng.integers(8, size=60)).to_csv(index=False)
    assert read(content, columns=["q0", "q1"]).shape == (60, 2)
    timed = survey[["q0", "q1"]].assign(n=rng.integers(8, size=60), seconds=rng.random(60))
    assert read(timed.to_csv(index=False), exclude="seconds").shape == (60, 3)


def test_a_run_of_names_includes_both_ends(read):
    text = "sex,A1,A2,A3,A1:A2\n0,1,0,1,0\n1,0,1,0,1\n0,1,1,0,0\n"
    for run in ("A1..A3", "A1:A3", "a1 .. a3"):
        assert read(text, columns=run).names == ("A1", "A2", "A3")
    assert read(text, exclude="A2..A3").names == ("sex", "A1", "A1:A2")
    assert read(text, columns="A1:A2").names == ("A1:A2",)
    with pytest.raises(ValueError, match="runs backwards: 'A1' comes first"):
        read(text, columns="A3..A1")
    with pytest.raises(ValueError, match=r"names the column 'A1\.\.A9'"):
        read(text, columns="A1..A9")
