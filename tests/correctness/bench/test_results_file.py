"""The results CSV: merging, and reading what spreadsheets make of it."""

import csv

import pytest
from results_samples import as_csv, row

from flce.bench.errors import BenchError
from flce.bench.results import COLUMNS, merge_rows, read_rows


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.csv"


def test_a_row_is_kept_unless_overwritten(path):
    merge_rows(path, [row()], overwrite=False)
    reordered = '{"dtype": "torch.bfloat16", "N": 8}'
    newer = row(y_value_50="2.0", extra_benchmark_config_str=reordered)
    assert merge_rows(path, [newer], overwrite=False) == 1
    assert read_rows(path) == [row()]
    assert merge_rows(path, [newer], overwrite=True) == 0
    assert read_rows(path) == [newer]
    assert path.read_text("utf-8").splitlines()[0] == ",".join(COLUMNS)


@pytest.mark.parametrize("column", [*COLUMNS[:4], "x_value", *COLUMNS[11:13]])
def test_rows_that_differ_in_their_key_both_stay(path, column):
    merge_rows(path, [row()], overwrite=False)
    merge_rows(path, [row(**{column: "7"})], overwrite=True)
    assert len(read_rows(path)) == 2


def test_a_failure_gives_way_to_a_result_and_never_replaces_one(path):
    empty = dict.fromkeys(COLUMNS[8:11], "")
    failure = row(metric_name="status", metric_unit="out of memory", **empty)
    merge_rows(path, [failure], overwrite=False)
    merge_rows(path, [row()], overwrite=False)
    assert read_rows(path) == [row()]
    merge_rows(path, [failure], overwrite=True)
    assert read_rows(path) == [row(), failure]


def test_a_users_own_column_survives_a_merge(path):
    path.write_text(as_csv(row(note="mine")), "utf-8")
    merge_rows(path, [row(y_value_50="2.0"), row(x_value="1")], overwrite=True)
    assert [each["note"] for each in read_rows(path)] == ["mine", ""]


@pytest.mark.parametrize("text", ["=SUM(A1)", "+cmd", "-2+3", "@x", "'=quoted"])
def test_text_never_becomes_a_formula(path, text):
    merge_rows(path, [row(gpu_name=text, y_value_20="-1.5")], overwrite=False)
    (stored,) = csv.DictReader(path.read_text("utf-8").splitlines())
    assert (stored["gpu_name"], stored["y_value_20"]) == (f"'{text}", "-1.5")
    assert read_rows(path)[0]["gpu_name"] == text


COMMAS = {"y_value_50": "1234,5", "y_value_20": "0,25", "y_value_80": "1300,125"}


@pytest.mark.parametrize(
    "data",
    [
        as_csv(row(), newline="\r\n").encode("utf-8-sig"),
        as_csv(row(), newline="\r").encode("cp1252"),
        as_csv(row(), delimiter="\t").encode("utf-16"),
        as_csv(row(**COMMAS), delimiter=";").encode(),
        as_csv(row(**COMMAS)).encode(),
        as_csv(row(**COMMAS, x_value="4.096"), delimiter=";").encode(),
        as_csv(row(x_value="4,096", y_value_50="1,234.5")).encode(),
        as_csv(row(x_value="4096.00", y_value_50="1 234.5")).encode(),
        f"sep=;\nMy results;;\n\n{as_csv(row(), delimiter=';')}\n;;;;\n".encode(),
        as_csv({name.upper(): cell for name, cell in reversed(row().items())}).encode(),
    ],
    ids=range(10),
)
def test_reads_a_file_as_a_spreadsheet_saves_it(path, data):
    path.write_bytes(data)
    assert read_rows(path) == [row()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é", "µs", "€", "Ô™±", "\xad€", "§Šƒ¿àß€Ð", "\x1b[1m\x1b[0m" * 3])
def test_a_few_odd_characters_are_read_as_they_were_written(path, encoding, text):
    path.write_bytes(as_csv(row(gpu_name=text)).encode(encoding))
    assert read_rows(path) == [row(gpu_name=text)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["显卡", "🚀", "µ\xd7\u2013€" * 50, "é显я🚀" * 50, "charset=cp1252 é"], ids=range(5)
)
def test_unicode_is_never_taken_for_windows_1252(path, encoding, text):
    path.write_bytes(f"{text}\n{as_csv(row(gpu_name=text))}".encode(encoding))
    assert read_rows(path) == [row(gpu_name=text)]


@pytest.mark.parametrize(
    "data",
    [
        as_csv(row(gpu_name="、")).encode("shift_jis"),
        as_csv(row()).encode("utf-16")[:-1],
        as_csv(row()).encode("utf-16-le"),
    ],
    ids=["undefined in Windows-1252", "cut inside a character", "no byte-order mark"],
)
def test_undecodable_bytes_are_never_written_back_as_a_guess(path, data):
    path.write_bytes(data)
    with pytest.raises(BenchError, match="not text in a known encoding"):
        merge_rows(path, [row()], overwrite=True)
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (as_csv(row(y_value_50="fast")), "line 2: y_value_50 must be a number, got 'fast'"),
        (
            as_csv(row(y_value_50="1,234", y_value_20="1", y_value_80="2"), delimiter=";"),
            "line 2: y_value_50 '1,234' could be 1234 or 1.234",
        ),
        (as_csv(row()).replace("1234.5", "1234,5"), "line 2: 16 cells under 15 columns"),
        (as_csv(row())[:-110], "line 2: .* cut short"),
        (as_csv(row())[:-50], "line 2: .* cut short"),
        (as_csv(row()).replace("gpu_name", "card"), "no column named gpu_name"),
        (as_csv(row(kernel_name="Total", kernel_provider="")), "'Total' .* has no kernel_provider"),
        ("PK\x03\x04", "is a workbook"),
        ("a\0b", "not text in a known encoding"),
    ],
    ids=range(9),
)
def test_an_unreadable_file_is_named_and_left_alone(path, data, cause):
    path.write_text(data, "utf-8")
    with pytest.raises(BenchError, match=cause):
        merge_rows(path, [row()], overwrite=True)
    assert path.read_text("utf-8") == data
