"""A file as people save it gives the clean file's table, or an error that names the option that settles it."""

import csv as plain_csv
import datetime as dt
import io
import random
from decimal import Decimal

import pyarrow as pa
import pytest

from einquery import Error
from einquery.loaders import CsvOptions, csv

CLEAN = 'id,name,day,v\n1,Zürich,2024-01-05,1.5\n2,"Paris, ""Orly""",2024-01-17,-1234.25\n3,NA,2024-02-03,\n'
TABLE = pa.table(
    {
        "id": [1, 2, 3],
        "name": ["Zürich", 'Paris, "Orly"', "NA"],
        "day": [dt.date(2024, 1, 5), dt.date(2024, 1, 17), dt.date(2024, 2, 3)],
        "v": [1.5, -1234.25, None],
    }
)
HEADER, FIRST, SECOND, THIRD = CLEAN.splitlines(keepends=True)


def read(content, notes=None, **options):
    data = content.encode() if isinstance(content, str) else content
    return csv.read(io.BytesIO(data), CsvOptions(**options), note=([] if notes is None else notes).append).read_all()


def delimited(mark):
    return CLEAN.replace(",", mark).replace(f"Paris{mark}", "Paris,")


def dated(*days):
    return CLEAN.replace("2024-01-05", days[0]).replace("2024-01-17", days[1]).replace("2024-02-03", days[2])


SAME = {
    "clean": CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "mac line ends": CLEAN.replace("\n", "\r"),
    "mixed line ends": HEADER + FIRST.replace("\n", "\r\n") + SECOND.replace("\n", "\r") + THIRD,
    "no last line end": CLEAN[:-1],
    "dos end mark": CLEAN + "\x1a",
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": delimited("\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "empty fields past the last column": HEADER + FIRST.replace("\n", ',"",\n') + SECOND + THIRD,
    "semicolons": delimited(";"),
    "bars": delimited("|"),
    "excel's hint": "sep=:\n" + delimited(":"),
    "spaces after commas": delimited(", "),
    "decimal commas": delimited(";").replace("1.5", "1,5").replace("-1234.25", "-1.234,25"),
    "spaces between thousands": delimited(";").replace("1.5", "1,5").replace("-1234.25", "\u22121\u00a0234,25"),
    "commas between thousands": CLEAN.replace("-1234.25", '"-1,234.25"'),
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "empty rows at the end": CLEAN + ",,,\n\n",
    "a marker for no value": CLEAN.replace("03,", "03,#N/A"),
    "day first": dated("05/01/2024", "17/01/2024", "03/02/2024"),
    "month first": dated("1/5/2024", "1/17/2024", "2/3/2024"),
    "dots": dated("5.1.2024", "17.1.2024", "3.2.2024"),
    "named months": dated("5 Jan 2024", "17-jan-2024", '"February 3, 2024"'),
}
NOTED = {
    "Windows-1252": CLEAN.encode("cp1252"),
    "'Readings'": "Readings\n\n" + CLEAN,
    "lines 1 to 2": "Readings,,,\nExported,2024-05-01,,\n,,,\n" + CLEAN,
    "# made by a, b": "# made by a, b\n" + CLEAN,
    "2 blank rows": HEADER + FIRST + "\n  \n" + SECOND + THIRD,
    "line 3, which is a comment": HEADER + FIRST + "# checked\n" + SECOND + THIRD,
    "the header again": HEADER + FIRST + "\ufeff" + HEADER + SECOND + THIRD,
}


@pytest.mark.parametrize("name", SAME)
def test_it_gives_the_same_table(name):
    notes = []
    assert read(SAME[name], notes) == TABLE
    assert notes == []


@pytest.mark.parametrize("words", NOTED)
def test_it_gives_the_same_table_and_says_what_it_assumed(words):
    notes = []
    assert read(NOTED[words], notes) == TABLE
    assert [words in note for note in notes] == [True]


@pytest.mark.parametrize(
    ("content", "cause", "options", "expected"),
    [
        ("a;b\n1,234;x\n", "'1,234' in line 2.*--decimal", {"decimal": ","}, {"a": [1.234], "b": ["x"]}),
        ("a;b\n1.234;x\n", "'1.234' in line 2.*--decimal", {"decimal": ","}, {"a": [1234], "b": ["x"]}),
        ('a\n"1,234"\n', "--decimal", {"decimal": "."}, {"a": [1234]}),
        ("a\n1,5\n2,5\n", "--decimal ,", {"decimal": ","}, {"a": [1.5, 2.5]}),
        ("d\n01/02/2024\n", "line 2.*--date-order", {"date_order": "mdy"}, {"d": [dt.date(2024, 1, 2)]}),
        ("d\n01/02/03\n", "--date-order ymd", {"date_order": "ymd"}, {"d": [dt.date(2001, 2, 3)]}),
        ("d\n13/01/2024\n01/13/2024\n", "line 3.*--text", {"text": ("d",)}, {"d": ["13/01/2024", "01/13/2024"]}),
        ("d\n2023-02-29\n", "line 2.*--null", {"null": ("2023-02-29",)}, {"d": [None]}),
        ("a\n1\n2\n?\n", r"'\?' in line 4.*--null", {"null": ("?",)}, {"a": [1, 2, None]}),
        ("a\n1\n2\n3b\n", "--text 'a'", {"text": ("a",)}, {"a": ["1", "2", "3b"]}),
        ("a,b\nm,s\n1,2\n3,4\n", "--header-rows 2", {"header_rows": 2}, {"a m": [1, 3], "b s": [2, 4]}),
        ("x,1\ny,2\n", "line 1.*--header-rows", {"header_rows": 0}, {"column0": ["x", "y"], "column1": [1, 2]}),
        ("0,1\n5,6\n", "--header-rows", {"header_rows": 1}, {"0": [5], "1": [6]}),
        ("Title\n\na\nx\n", "--skip-rows 2", {"skip_rows": 2}, {"a": ["x"]}),
        ("k,v\nx,1\nTotal,1\n", "line 3.*--skip-footer 1", {"skip_footer": 1}, {"k": ["x"], "v": [1]}),
        ("k,v\nx,1\nTotal,1\n", "--skip-footer 0", {"skip_footer": 0}, {"k": ["x", "Total"], "v": [1, 1]}),
        ("k,v\nx,1\n,\nSource: us,\n", "--skip-footer 1", {"skip_footer": 1}, {"k": ["x"], "v": [1]}),
        ("k,v\nx,1\nend\n", "line 3.*--skip-footer", {"skip_footer": 1}, {"k": ["x"], "v": [1]}),
        ("k,v\nx\ny,1\n", "line 2.*--pad-rows", {"pad_rows": True}, {"k": ["x", "y"], "v": [None, 1]}),
        ('k,v\n1,"a\n2,b\n', "line 2.*--quote none", {"quote": "none"}, {"k": [1, 2], "v": ['"a', "b"]}),
        ('k\n"a \\"b\\" c"\n', "--escape", {"escape": "\\"}, {"k": ['a "b" c']}),
        ("k\nЖЮЛИЯ\n".encode("cp1251"), "--encoding", {"encoding": "cp1251"}, {"k": ["ЖЮЛИЯ"]}),
        ("k\ncafé\n".encode("mac_roman"), "--encoding", {"encoding": "mac_roman"}, {"k": ["café"]}),
    ],
)
def test_an_ambiguous_file_is_refused_until_the_named_option_settles_it(content, cause, options, expected):
    with pytest.raises(Error, match=cause):
        read(content)
    assert read(content, **options).to_pydict() == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no rows"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 fields"),
        ("a,b\n1,2\n" + "," * 30_000 + "\n", "over the limit of 20,000"),
        ("1,2\n3,4,5\n6,7\n", "line 2 has 3 fields"),
        ('a,b\n"x\ny",1\n"p\nq"\n', "line 4 has 1 fields"),
        ('a,b\n"x\ny",1\n"p"q,2\n', "quotes in line 4"),
        ("a;b\n1.5;x\n2,5;y\n", "decimal mark"),
        ("t\n2024-01-01 10:00Z\n2024-01-01 10:00\n", "time zone"),
        (b"PK\x03\x04rest", "workbook"),
        ("a\né\n".encode() + "é\n".encode("cp1252"), "--encoding"),
        ("a,b\n1,some\0thing longer\n", "line 2 holds a NUL"),
    ],
)
def test_a_broken_file_is_refused(content, cause):
    with pytest.raises(Error, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("zip\n01234\n98765\n", {"zip": ["01234", "98765"]}),
        ("n\n9007199254740993\n+7\n", {"n": [9007199254740993, 7]}),
        ("n\n18446744073709551616\n", {"n": [Decimal(2**64)]}),
        ("x\n1e3\n-inf\n.5\n", {"x": [1000.0, float("-inf"), 0.5]}),
        ("a;b\n1.234;0,5\n", {"a": [1234], "b": [0.5]}),
        ("ok\nTRUE\nfalse\nNA\n", {"ok": [True, False, None]}),
        ('a\n""\n1\n', {"a": [None, 1]}),
        ("a,b\n", {"a": [], "b": []}),
        ("a,A,\n1,2,3\n", {"a": [1], "A_1": [2], "column2": [3]}),
        (",v\n0,5\n1,6\n", {"column0": [0, 1], "v": [5, 6]}),
        ("1.5,2\n3,4\n", {"column0": [1.5, 3.0], "column1": [2, 4]}),
        ("# x y\n1.0e+00 2.0e+00\n3.0e+00   4.0e+00\n", {"x": [1.0, 3.0], "y": [2.0, 4.0]}),
        ("#,colour\n1,#fff\n#2,#000\n#3,#111\n", {"#": ["1", "#2", "#3"], "colour": ["#fff", "#000", "#111"]}),
        ("land,2020,2021\nx,1,2\n", {"land": ["x"], "2020": [1], "2021": [2]}),
        ("name\nAnn Lee\nBo Chan\n", {"name": ["Ann Lee", "Bo Chan"]}),
        ('a,b\r\n"x\r\ny",1\r\n', {"a": ["x\ny"], "b": [1]}),
        ('a,b\n"x\r\ny\rz",1\n', {"a": ["x\r\ny\rz"], "b": [1]}),
        ("Title\na,b\r1,2\r3,4\r", {"a": [1, 3], "b": [2, 4]}),
        ("É,é\n±§¶†‡,\x1b[32m✅\n", {"É": ["±§¶†‡"], "é": ["\x1b[32m✅"]}),
        ("t\n1/31/2024 1:05 PM\n2/1/2024\n", {"t": [dt.datetime(2024, 1, 31, 13, 5), dt.datetime(2024, 2, 1)]}),
        ("t\n2024-01-01T02:00:00+02:00\n", {"t": [dt.datetime(2024, 1, 1, tzinfo=dt.UTC)]}),
    ],
)
def test_values(content, expected):
    assert read(content).to_pydict() == expected


def test_a_type_comes_from_the_whole_file(monkeypatch):
    monkeypatch.setattr("einquery.loaders.csv.text.PIECE_CHARS", 1 << 14)
    monkeypatch.setattr("einquery.loaders.csv.layout._SAMPLE_CHARS", 1 << 10)
    table = read("a,b\n" + "1,\n" * 20_000 + "2.5,word\n")
    assert table.slice(20_000).to_pylist() == [{"a": 2.5, "b": "word"}]
    with pytest.raises(Error, match="'oops' in line 20002"):
        read("a,b\n" + "1,2\n" * 20_000 + "3,oops\n")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_an_encoding_is_found_in_a_long_table_of_numbers(encoding):
    table = read(("a,b\n" + "-.5,1.5e-3\n" * 9000 + "1,é\n").encode(encoding), text=("b",))
    assert table.slice(9000).to_pylist() == [{"a": 1, "b": "é"}]


@pytest.mark.parametrize("seed", range(30))
def test_whatever_a_csv_writer_wrote_comes_back(seed, monkeypatch):
    monkeypatch.setattr("einquery.loaders.csv.text.PIECE_CHARS", 64)
    rng = random.Random(seed)
    rows = [
        {
            "n": n,
            "x": rng.choice([None, rng.uniform(-1e6, 1e6), rng.random() * 1e-9]),
            "words": "w" + "".join(rng.choices("ab é,;\t|\"'\n#" if n % 7 == 0 else "ab", k=rng.randrange(9))),
        }
        for n in range(60)
    ]
    text = io.StringIO()
    dialect = {"delimiter": rng.choice(",;\t|"), "lineterminator": rng.choice(["\n", "\r\n"])}
    writer = plain_csv.DictWriter(text, rows[0], quoting=rng.choice([0, 0, 1, 2]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    footer = rng.randrange(20)
    assert read(text.getvalue(), skip_footer=footer).to_pylist() == rows[: 60 - footer]


def test_damaged_files_raise_nothing_but_error():
    rng, refused = random.Random(0), 0
    samples = [each if isinstance(each, bytes) else each.encode() for each in (*SAME.values(), *NOTED.values())]
    for _ in range(300):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 9, 99])] = rng.choice([b"", *(bytes([c]) for c in b'",;\n\r#9.- \xff\0')])
        try:
            read(bytes(data)).validate(full=True)
        except Error:
            refused += 1
    assert 25 < refused < 275


def test_options_are_respelt_for_http():
    message = "give --date-order dmy, --null '?' or --pad-rows to go on"
    assert csv.for_http(message) == "give date_order=dmy, null='?' or pad_rows to go on"
