import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from concap_scale.data.points import open_points
from concap_scale.data.sources import open_array
from concap_scale.errors import InputError
from tests.data.support import read

VALUES = [[1.5, -2, 1400.25], [0.125, 3, 17], [4, 5, 6]]


def load(tmp_path, text, label_column=None):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with open_points(path, label_column=label_column) as points:
        return points.read(0, points.shape[0]).tolist(), None if points.targets is None else points.targets.tolist()


@settings(max_examples=100)
@given(data=st.data())
def test_a_table_reads_the_same_however_it_is_saved(tmp_path_factory, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    values = (rng.integers(-4000, 4000, (pick(1, 2, 5, 120), pick(1, 2, 7))) + 0.5) / 16
    classes = rng.integers(0, 2, len(values))
    delimiter, mark, names = pick(",", ";", "\t", "|"), pick(".", ","), pick(["0", "1"], ["café", "T-shirt, top"])
    rows = [[repr(value).replace(".", mark) for value in row] for row in values.tolist()]
    header, label = [f"x{c}" for c in range(values.shape[1])], pick(None, 0, values.shape[1])
    if label is not None:
        header.insert(label, "kind")
        for row, number in zip(rows, classes, strict=True):
            row.insert(label, names[number])
    has_header = pick(True, False)
    if has_header:
        title = pick([], [["Measurements"]], [["Run of May 2024"] + [""] * (len(header) - 1), []])
        rows = [*title, header, *rows]
    rows.insert(data.draw(st.integers(0, len(rows))), pick([], [""] * len(header)))
    text = io.StringIO()
    # A lone column of decimal commas is two columns unless it is quoted.
    quoting = csv.QUOTE_ALL if len(header) == 1 else pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    csv.writer(text, delimiter=delimiter, lineterminator=pick("\n", "\r\n", "\r"), quoting=quoting).writerows(rows)
    content = text.getvalue().encode(pick("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"))
    column = "kind" if has_header and label is not None else label
    found, targets = load(tmp_path_factory.mktemp("table"), pick(bytes, gzip.compress)(content), column)
    assert found == values.tolist()
    if label is not None:
        order = ["0", "1"] if names[0] == "0" else sorted({names[number] for number in classes})
        assert targets == [order.index(names[number]) for number in classes]


@pytest.mark.parametrize(
    "text",
    [
        "# a b c\n1.5   -2 1.40025e3\n# a remark\n .125 3 17\n4 5 6",
        "sep=;\na;b;c;\n1,5;\u22122;1.400,25;\n0,125;3;17;\n4;5;6;\n",
        'a, b, c\n1.5, -2, "1,400.25"\na, b, c\n0.125, 3, 17\n4, 5, 6\n',
        "a;b;c\nmm;-;kg\n1,5;-2;1 400,25\n0,125;3;17\n4;5;6\n",
        ",0,1,2\n0,1.5,-2,1400.25\n1,0.125,3,17\n2,4,5,6\n",
        ",a,b,c\na,1.5,-2,1400.25\nb,0.125,3,17\nc,4,5,6\n",
        '"a" "b" "c"\n"1" 1.5 -2 1400.25\n"2" 0.125 3 17\n"3" 4 5 6\n',
        ",,,\n,Year,2024,\n,a,b,c\n,1.5,-2,1400.25\n,0.125,3,17\n,4,5,6\n",
    ],
)
def test_what_programs_write(tmp_path, text):
    assert load(tmp_path, text) == (VALUES, None)


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        ("1,x,3\n4,5,6\n7,8,9\n", None, "Line 1 .* 'x'"),
        ("a,b\n1,\n4,5\n7,8\n", None, "Line 2 .*column 'b', has no value"),
        ("NA,NA\n4,5\n7,8\n", None, "Line 1 .* has no value"),
        ("1,2\n#N/A,5\n7,8\n", None, "Line 2 .* has no value"),
        ("1,2\n3,4\n5,6,7\n", None, "Line 3 .* more values"),
        ("1,2,9\n3,4\n5,6\n", None, "Line 1 .* more values"),
        ("1,2\n3,1_0\n5,6\n", None, "Line 2 .* '1_0'"),
        ("1,234;5\n6;7\n", None, "Line 1 .* '1,234'.* thousands"),
        ("1.234;5\n6;7\n", None, "Line 1 .* '1.234'.* thousands"),
        ("1,5;5\n6.5;7\n", None, "Line 2 .* decimal mark"),
        ("a,kind\n1,cat\n2,dog\n", None, "--label-column kind"),
        ("a,b\n1,2.5\n2,(1.5)\n3,(0.5)\n4,(7.0)\n", None, r"'\(1.5\)' on line 3"),
        ("a,b\n1,2.5\n2,1.5-\n3,0.5-\n4,7.0-\n", None, "'1.5-' on line 3"),
        ("a,kind\n1,cat\n2,dog\n", "type", "no column 'type'.*a, kind"),
        ("a,kind\n1,cat\n2,\n3,dog\n", "kind", "Line 3 .* no class"),
        ("kind,a\ncat,1\ndog,2\nTotal,3\n", "kind", "Line 4 .* totals"),
        ("a,b\n", None, "table.csv"),
        ("\n \n", None, "no rows"),
    ],
)
def test_a_fault_is_named_and_no_row_is_dropped(tmp_path, text, label, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, text, label)


def test_decimal_commas_far_down_are_found(tmp_path):
    assert load(tmp_path, "1;2\n" * 300 + "1,250;0,5\n")[0][-1] == [1.25, 0.5]


def test_pandas_header_is_clear_only_above_decimals(tmp_path):
    assert load(tmp_path, "0,1,2\n1.5,2.0,3.0\n")[0] == [[1.5, 2, 3]]
    for text in ("0,1,2,3\n3,2,1,0\n", "0,1\n5,7\n", "0\n0.5\n0.25\n"):
        with pytest.raises(InputError, match="--header or --no-header"):
            load(tmp_path, text)


def test_a_numbered_header_with_a_label(tmp_path):
    assert load(tmp_path, "0,1,label\n7,8,1\n5,6,0\n", "label") == ([[7, 8], [5, 6]], [1, 0])
    assert load(tmp_path, "1,caf\u00e9\n2,cafe\u0301\n", "1")[1] == [0, 0]


def test_whole_numbers_are_integers(tmp_path):
    np.savetxt(tmp_path / "labels.tsv", [[-7, 2**40], [3, 3]], delimiter="\t")
    with open_array(tmp_path / "labels.tsv") as labels:
        assert labels.dtype == np.int64 and labels.read(0, 2).tolist() == [[-7, 2**40], [3, 3]]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("1\n0\n1\n", ""),
        ("digit\n1.0\n0.0\n1.0\n", ""),
        ("tank top\nankle boot\ntank top\n", ""),
        ("label\ndog\ncat\ndog\n", ""),
        (",kind\n0,dog\n1,cat\n2,dog\n", ""),
        ("0,1\n1,0\n0,1\n", ""),
        ("file,kind\na.png,dog\nb.png,cat\nc.png,dog\n", ":kind"),
        ("file,digit\na.png,1\nb.png,0\nc.png,1\n", ":digit"),
    ],
)
def test_targets_from_a_table(tmp_path, text, key):
    (tmp_path / "y.csv").write_text(text)
    with open_points(VALUES, f"{tmp_path}/y.csv{key}") as points:
        assert points.targets.tolist() == [1, 0, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("padding", [0, 1])
def test_a_long_file_is_decoded_whatever_its_length(tmp_path, encoding, padding):
    text = "x" * padding + "a;Größe\n" + f"1\u00a0400,5;{'é' * 200}\n" * 90
    assert load(tmp_path, text.encode(encoding), "Größe") == ([[1400.5]] * 90, [0] * 90)


@pytest.mark.filterwarnings("error::concap_scale.errors.ConcapWarning")
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("rownames,a,b,c\n1,1.5,-2,1400.25\n2,0.125,3,17\n3,4,5,6\n", {}),
        ("row.names,a,b,c\nMazda,1.5,-2,1400.25\nFiat,0.125,3,17\nVolvo,4,5,6\n", {}),
        ('"a" "b" "c"\n"7" 1.5 -2 1400.25\n"2" 0.125 3 17\n"40" 4 5 6\n', {}),
        (",Unnamed: 0,a,b,c\n0,4,1.5,-2,1400.25\n1,7,0.125,3,17\n2,9,4,5,6\n", {}),
        (",3,8,15\n3,1.5,-2,1400.25\n8,0.125,3,17\n15,4,5,6\n", {}),
        (",2019,2021,2022\nOslo,1.5,-2,1400.25\nRome,0.125,3,17\nBern,4,5,6\n", {}),
        ("900,902,904,label\n1.5,-2,1400.25,0\n0.125,3,17,1\n4,5,6,0\n", {"label_column": -1}),
        ("900,902,904,label\n1.5,-2,1400.25,a\n0.125,3,17,b\n4,5,6,a\n", {"label_column": -1}),
        ("kind,9,2,4\n0,1.5,-2,1400.25\n1,0.125,3,17\n0,4,5,6\n", {"label_column": 0}),
        ("9,2,4\n1.5,-2,1400.25\n0.125,3,17\n4,5,6\n", {"header": True}),
        ("Title\n9,b,4\n1.5,-2,1400.25\n0.125,3,17\n4,5,6\n", {"header": True}),
        (",9,2,4\n5,1.5,-2,1400.25\n3,0.125,3,17\n8,4,5,6\n", {"header": True}),
        ("a,b,c\n1.5,-2,1400.25\n0.125,3,17\n4,5,6\n", {"header": True}),
        ("# made today\n1.5,-2,1400.25\n0.125,3,17\n4,5,6\n", {"header": False}),
        ("id,a,b,c,note\nk1,1.5,-2,1400.25,\nk2,0.125,3,17,wet\nk3,4,5,6,\n", {"drop_column": ["ID", "note"]}),
        ("1.5,NA,-2,1400.25,x\n0.125,1,3,17,y\n4,2,5,6,z\n", {"drop_column": [1, "-1"]}),
    ],
)
def test_row_names_headers_and_dropped_columns_are_not_values(tmp_path, text, options):
    (tmp_path / "table.csv").write_text(text)
    with open_points(tmp_path / "table.csv", **options) as points:
        assert points.read(0, 9).tolist() == VALUES


def test_a_header_of_wavelengths_is_no_point(tmp_path):
    rows = np.random.default_rng(0).random((6, 4)).round(3)
    body = "".join(",".join(map(str, row)) + "\n" for row in rows)
    for header in ("900.5,902.1,904,907\n", "7157,672,1956,348\n"):
        with pytest.raises(InputError, match="--header or --no-header"):
            load(tmp_path, header + body)
        np.testing.assert_allclose(read(next(tmp_path.iterdir()), header=True).values, rows, rtol=1e-6)


def test_a_label_matrix_may_begin_with_a_count(tmp_path):
    labels = np.vstack([np.arange(10), np.random.default_rng(0).integers(0, 3, (5, 10))])
    np.savetxt(path := tmp_path / "labels.csv", labels, "%d", ",")
    with pytest.raises(InputError, match="--header or --no-header"), open_array(path):
        pass
    for header in (False, True):
        with open_array(path, header=header) as found:
            np.testing.assert_array_equal(found.read(0, 9), labels[int(header) :])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (",2,3\n4,5,6\n9,8,9\n", {}, "Line 1 .* no value.*--header"),
        ("a,b\n1,2\n3,4\n", {"header": False}, "Line 1 .* 'a'"),
        ("a,b\n1,2\n3,4\n", {"drop_column": ["c"]}, "no column 'c'.*a, b"),
        ("a,b\n1,2\n3,4\n", {"drop_column": "a", "label_column": "b"}, "no input"),
    ],
)
def test_column_options_that_do_not_fit(tmp_path, text, options, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=message), open_points(tmp_path / "table.csv", **options):
        pass


@pytest.mark.parametrize(
    ("text", "options", "left_out"),
    [
        ("name,a,b,c\n#1,1.5,-2,1400.25\nx,0.125,3,17\n#tag,4,5,6\n", {"drop_column": "name"}, "left out: name"),
        ("#x,1.5,-2,1400.25\ny,0.125,3,17\nz,4,5,6\n", {"drop_column": 0, "header": False}, "left out: 0"),
        ("a,b,c\n1.5,-2,1400.25\n#9,9,9\n0.125,3,17\n4,5,6\n", {}, "1 line is left out: 3 ('#9 9 9')"),
        ("a,b,c\n-,-,-\n1.5,-2,1400.25\n0.125,3,17\n4,5,6\n", {}, "1 line is left out: 2 ('- - -')"),
        ("a,b,c\n,mm,kg\n1.5,-2,1400.25\n0.125,3,17\n4,5,6\n", {}, "1 line is left out: 2 ('mm kg')"),
        ('a,b,c,d\n1.5,-2,1400.25,"x\n9,9,9,y"\n0.125,3,17,z\n4,5,6,z\n', {"drop_column": "d"}, "these lines: 3"),
    ],
)
def test_what_is_not_a_value_is_named(tmp_path, text, options, left_out):
    (tmp_path / "table.csv").write_text(text)
    points = read(tmp_path / "table.csv", **options)
    assert points.values.tolist() == VALUES and left_out in points.said and not points.codes


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_accent_is_decoded_as_an_early_one_is(tmp_path, encoding):
    (tmp_path / "table.csv").write_text("a,kind\n" + "0.5,zebre\n" * 25_000 + "1.5,éland\n", encoding)
    with open_points(tmp_path / "table.csv", label_column="kind") as points:
        assert points.class_names == {0: "zebre", 1: "éland"}


def test_bytes_that_are_in_no_encoding_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"table\.csv"):
        load(tmp_path, b"a,kind\n1,caf\x81\n2,tea\n", "kind")


@pytest.mark.parametrize("first", ["(1.5),(2.5)", "1.5-,2.5-", "$1.50,$2.50"])
@pytest.mark.parametrize("header", ["a,b\n", ""])
def test_a_first_row_in_accounting_style_is_refused_and_not_taken_for_a_header(tmp_path, first, header):
    (tmp_path / "x.csv").write_text(f"{header}{first}\n3,4\n5,6\n7,8\n")
    with pytest.raises(InputError, match="is not a number"), open_points(tmp_path / "x.csv"):
        pass
