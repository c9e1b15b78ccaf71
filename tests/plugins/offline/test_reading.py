import datetime
import gzip
import json

import numpy as np
import polars
import pyarrow.parquet
import pytest

import graftrl
from graftrl_offline import TableCollector, cells, source
from helpers import assert_same_state

CLEAN = """when,city,spend,item,click,p,w
2024-03-01 08:00,Zürich,1250.5,7,1,0.125,1
2024-03-02 09:00,New York,-3,10,0,0.5,10
2024-03-13 10:00,Zürich,2000,7,0,1,10
"""
COLUMNS = {"action": "item", "reward": "click", "propensity": "p", "weight": "w", "features": "city,spend"}


def read(data, **settings):
    collector = TableCollector(graftrl.Context(seeds=np.random.SeedSequence(0)), data=data, **COLUMNS | settings)
    module = graftrl.RLModule(collector.spaces)
    return collector.encoding.dump(), collector.collect(module)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def test_a_clean_table_gives_its_values(saved):
    encoding, rollout = read(saved(CLEAN), holdout=0)
    order = rollout["propensity"].flatten().argsort()
    assert (encoding["actions"], encoding["categories"]) == (["7", "10"], {"city": ["Zürich", "New York"]})
    values = {name: rollout[name].flatten()[order].tolist() for name in ("action", "reward", "weight", "propensity")}
    assert values == {"action": [0, 1, 0], "reward": [1, 0, 0], "weight": [1, 10, 10], "propensity": [0.125, 0.5, 1]}
    spend = np.array([1250.5, -3, 2000])
    assert rollout["obs"]["numbers"].flatten()[order] == pytest.approx((spend - spend.mean()) / spend.std(), abs=1e-4)
    assert rollout["terminated"].all()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ",").replace("1250", "1.250").replace("2000", "2.000"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "Clicks in March,,,,,,\n\n" + CLEAN.replace("\n2024-03-02", "\n,,,,,,\n\n2024-03-02") + ",,\n \n",
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", " , ").replace("click", "Click").replace("New York", "New\xa0York"),
        CLEAN.replace("1250.5", '"1,250.50"').replace("2000", '"2,000"').replace("-3,", "−3,"),
        CLEAN.replace("0.125", "12.5%").replace(",7,1,", ",7.0,TRUE,").replace(",7,0", ",7,FALSE"),
        CLEAN.replace("ü", "u\u0308", 1).replace("2000", "2.00E+03"),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_equals_the_clean_one(saved, text):
    assert_same_state(read(saved(text), time="when"), read(saved(CLEAN, "clean.csv"), time="when"))


def test_every_format_gives_the_same_rollout_across_blocks(saved, tmp_path, monkeypatch, example):
    monkeypatch.setattr(source, "CELLS_IN_A_BLOCK", 1)
    log, _ = example.simulate(2500, seed=0)
    frame = polars.DataFrame(log)
    pyarrow.parquet.write_table(pyarrow.table(log), tmp_path / "log.parquet", row_group_size=700)
    others = [
        frame,
        frame.lazy().with_columns(polars.col("segment", "item").cast(polars.Categorical)),
        frame.to_dicts(),
        tmp_path / "log.parquet",
        saved(frame.write_csv()),
        saved(gzip.compress(frame.write_csv().encode()), "log.csv.gz"),
        saved(frame.write_ndjson(), "log.jsonl"),
    ]
    settings = example.COLUMNS | {"weight": None, "features": "*"}
    for other in others:
        assert_same_state(read(other, **settings), read(log, **settings))


def test_json_lines_may_change_their_types_far_into_the_file(saved):
    usual = {"city": 3, "spend": 1, "item": 2**53 + 1, "click": False, "p": 0.5, "w": 1}
    late = {"city": "x", "spend": 2.5, "item": 1.5, "click": 1, "p": "0.25", "w": 1}
    rows = [usual] * 10_000 + [late]
    as_csv = "\n".join([",".join(usual), *(",".join(map(str, row.values())) for row in rows)])
    files = saved("\n".join(map(json.dumps, rows)), "log.jsonl"), saved(as_csv)
    assert_same_state(*(read(file, holdout=0, categories="city") for file in files))


def test_the_decimal_mark_is_for_text_and_leaves_json_numbers_alone(saved):
    row = {"city": "a", "spend": 1.234, "item": 1, "click": 0, "p": "0,5", "w": 1}
    assert read(saved(json.dumps(row), "log.jsonl"), holdout=0, decimal=",")[0]["numbers"]["spend"][0] == 1.234


def test_a_list_of_allowed_actions_is_the_same_however_it_is_kept(saved):
    lists = [[7, 3], [10, 7], [7]]
    frame = polars.read_csv(saved(CLEAN))
    texts = polars.Series([list(map(str, allowed)) for allowed in lists])
    for column in (
        polars.Series(lists),
        texts,
        texts.cast(polars.List(polars.Categorical)),
        polars.Series([[7, 7], [7, 10], [7, None]], dtype=polars.Array(polars.Float64, 2)),
        polars.Series(["7 | 3|", " ['10', \"7\"] ", "7.0;7"]),
        polars.Series(["7", "7,10", "7"], dtype=polars.Categorical),
    ):
        rollout = read(frame.with_columns(allowed=column), mask="allowed", holdout=0)[1]
        order = rollout["propensity"].flatten().argsort()
        assert rollout["action_mask"][order, 0].int().tolist() == [[1, 0], [1, 1], [1, 0]]
    with pytest.raises(graftrl.GraftError, match=r"row 3, column 'allowed': .* a spreadsheet's error"):
        read(frame.with_columns(allowed=polars.Series(["7|3", "10|7", "7|#REF!"])), mask="allowed")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",p,", ",prob,", r"log.csv has no column 'p'.*propensity=COLUMN"),
        (",w\n", ",click\n", "log.csv has 2 columns called 'click'"),
        ("New York", "", "log.csv, row 3, column 'city': the cell is empty"),
        (",-3,", ", ,", "log.csv, row 3, column 'spend': the cell is empty"),
        (",-3,", ",n/a,", "row 3, column 'spend': 'n/a' is not a number"),
        (",-3,", ",$3,", r"row 3, column 'spend': '\$3' is not a number"),
        (",-3,", ",1e39,", "row 3, column 'spend': a number must be finite"),
        (",0.5,", ",0,", r"row 3, column 'p': a propensity must be in \(0, 1\], but the cell holds '0'"),
        (",0.5,", ",1.01,", r"row 3, column 'p': a propensity must be in \(0, 1\]"),
        (",1,10\n", ",1,-1\n", "row 4, column 'w': a weight cannot be negative"),
        (",10,0,", ",10,NaN,", "row 3, column 'click': a number must be finite"),
        (",10,0,", ",NULL,0,", "row 3, column 'item': 'NULL' stands for a missing value"),
        (",10,0,", ",1.23457E+15,0,", "row 3, column 'item': .* a spreadsheet has rounded"),
        ("New York", "#REF!", "row 3, column 'city': .* a spreadsheet's error"),
        ("New York", "New York, NY", "log.csv, row 3: it has 8 cells, but the header has 7"),
        ("2024-03-02", "02/03/2024", "row 3, column 'when': .* time_format="),
        (CLEAN.partition("\n")[2], "", "log.csv has no rows"),
        (CLEAN, "", "log.csv is empty"),
    ],
)
def test_bad_data_is_named_by_file_row_and_column(saved, old, new, message):
    with pytest.raises(graftrl.GraftError, match=message):
        read(saved(CLEAN.replace(old, new)), time="when")


def test_a_row_has_the_number_that_a_spreadsheet_shows(saved):
    rows = ['2024-03-01,"Two\nlines",1,7,0,0.5,1', "", ",,"] * 20_000  # More than the reader takes at once.
    text = "\n".join(["A title", CLEAN.partition("\n")[0], *(row + " " * 40 for row in rows), "2024-03-01,a,1,7,0,2,1"])
    with pytest.raises(graftrl.GraftError, match="row 60003, column 'p'"):
        read(saved(text))


def test_other_files_are_refused_with_the_cause(saved):
    row = {"city": "a", "spend": 1, "item": 1, "click": 0, "p": 1, "w": 1}
    lacking = json.dumps(row) + "\n\n" + json.dumps(row).replace('"spend": 1, ', "")
    for file, message in [
        (saved(CLEAN.encode("cp1252"), "windows.csv"), "not UTF-8"),
        (saved(CLEAN.encode("utf-16"), "wide.csv"), "not UTF-8"),
        (saved(b"PK", "log.xlsx"), "must be .csv"),
        (saved(CLEAN, "log.parquet"), "Cannot read .*log.parquet"),
        (saved(lacking, "log.jsonl"), "log.jsonl, row 3, column 'spend': the cell is empty"),
        (saved(json.dumps([row]), "log.json"), "row 1: a line must be a JSON object"),
        ({name: [cell, "x" if name == "click" else cell] for name, cell in row.items()}, "row 2, column 'click'"),
    ]:
        with pytest.raises(graftrl.GraftError, match=message):
            read(file)


@pytest.mark.parametrize(("cell", "decimal"), [("1.250", ","), ("1,250", ".")])
def test_a_number_that_can_be_read_in_two_ways_needs_the_decimal_mark(saved, cell, decimal):
    file = saved(f"city;spend;item;click;p;w\na;{cell};1;0;1;1\n")
    with pytest.raises(graftrl.GraftError, match=r"row 2, column 'spend': .* two ways"):
        read(file, holdout=0)
    assert read(file, holdout=0, decimal=decimal)[0]["numbers"]["spend"][0] == 1250


@pytest.mark.parametrize(
    ("text", "decimal"), [("0,125", "."), ("0.125", ","), ("1,25", "."), ("12 34", "."), ("1_0", ".")]
)
def test_a_mark_in_the_wrong_place_is_not_passed_over(text, decimal):
    with pytest.raises(ValueError, match="not a number"):
        cells.number(text, decimal)


def test_the_latest_rows_are_held_out_however_times_are_written(saved):
    local = (
        CLEAN.replace("2024-03-01", "01/04/2024")
        .replace("2024-03-02", "02/03/2024")
        .replace("2024-03-13", "13/03/2024")
    )
    frame = polars.read_csv(saved(CLEAN)).with_columns(
        when=polars.Series([datetime.date(2024, m, 1) for m in (4, 2, 3)])
    )
    zoned = frame.with_columns(when=polars.Series(["2024-03-01T08:00-05:00", "2024-03-01T09:00Z", "2024-03-01T10:00Z"]))
    mixed = zoned.with_columns(polars.col("when").str.replace("Z", ""))
    for data, settings in [(saved(local), {"time_format": "%d/%m/%Y %H:%M"}), (frame, {}), (zoned, {}), (mixed, {})]:
        assert sorted(read(data, time="when", **settings)[1]["propensity"].flatten().tolist()) == [0.5, 1]


def test_what_is_known_only_after_acting_is_never_a_feature(saved):
    encoding, _ = read(saved(CLEAN), features="*", time="when")
    assert [*encoding["numbers"], *encoding["categories"]] == ["spend", "city"]
    with pytest.raises(graftrl.GraftError, match="'click' is the reward"):
        read(saved(CLEAN), features="city,click")


def test_the_user_hears_of_likely_mistakes(notices):
    days = [f"{day} March" for day in range(30)]
    log = {"action": [0] * 30, "reward": [0] * 30, "weight": [2] * 30, "day": days}
    graftrl.make("reinforce", data=log, features="day")
    assert "not used without weight=weight" in notices()[0]
    assert "'0 March' is taken for categories" in notices()[1]
