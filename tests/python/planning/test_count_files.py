"""The files of counts that `tokenferry balance` reads."""

import json
import zipfile

import numpy as np
import pytest
import torch
from in_process import answer

import tokenferry
from tokenferry.planning.counts import read_counts

LAYERS = [[0, 0, 0, 0], [90, 10, 30, 30], [5, 5, 1200, 40]]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "counts"
        if isinstance(content, str):
            path.write_text(content)
        else:
            torch.save(content, path)
        return path

    return save


def steps():
    """Two steps that add up to LAYERS, and one that the recorder has not reached."""
    first = np.array(LAYERS) // 3
    return np.stack([first, LAYERS - first, 0 * first])


def vllm_lines():
    """Expert 2 has a second slot, and the slots move between the two records."""
    records = [{"record_type": "eplb_load_meta", "num_layers": 3}]
    for counts, order in zip(steps(), ([0, 1, 2, 3, 2], [2, 3, 2, 1, 0]), strict=False):
        loads = counts[:, order] / np.bincount(order)[order]
        records.append(
            {
                "record_type": "eplb_load_stats",
                "expert_load": loads.tolist(),
                "p2l_map": [order] * 3,
            }
        )
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(LAYERS),
        json.dumps(steps().tolist()),
        json.dumps({"logical_count": np.array(LAYERS, float).tolist()}, indent=1),
        {"rank": 0, "logical_count": torch.tensor(steps(), dtype=torch.int32), "other": None},
        torch.tensor(LAYERS),
        vllm_lines(),
        {
            "expert_load_window": torch.tensor(steps()).flip(2),
            "physical_to_logical_map": torch.tensor([[3, 2, 1, 0]] * 3),
        },
        'e3,layer,e0,e1,e2,note\n0,0e0,0,0,0,a\n40,2.0,5,5,"1,200",b\n30,1,90,10,30,c',
        "expert,layer,count\n"
        + "".join(f"{e},layers.{n}.mlp,{LAYERS[n][e]}\n" for e in (3, 0, 1, 2) for n in range(3)),
    ],
    ids=["lists", "steps", "sglang", "sglang.pt", "tensor", "vllm", "vllm.pt", "wide", "long"],
)
def test_counts_by_layer_read_the_same_from_every_source(saved, content):
    assert read_counts(saved(content)) == dict(enumerate(LAYERS))


def test_each_layer_gets_its_own_placement(saved, tmp_path):
    line = ["balance", saved(json.dumps(LAYERS)), "--ranks", "2", "--spare-slots", "2"]
    report = answer(*line, "--json")
    expected = [tokenferry.balance(counts, 2, spare_slots=2) for counts in LAYERS]
    assert [layer["placement"] for layer in report["layers"]] == expected
    assert report["contiguous_hottest_over_mean"] == pytest.approx((100 + 1240) / 705)
    assert report["hottest_over_mean"] == pytest.approx(1)
    text = answer(*line, "--plot", tmp_path / "layers.svg")
    assert "Layer 2: " + " | ".join(" ".join(map(str, ids)) for ids in expected[2]) in text
    assert "hottest rank over the mean" in (tmp_path / "layers.svg").read_text()


@pytest.mark.parametrize(
    "content",
    [
        "30\n1,200\n5",
        "count\n30\n1,200.0\n5",
        'expert,count\n0,30\n1,"1,200"\n2,5',
        "expert\tcount\n0\t30\n1\t1,200\n2\t5",
        "expert;count\n0;30,0\n1;1.200,0\n2;5,0",
        "expert;count\n0;30\n1;1\u202f200\n2;5",
        "30\n1'200\n5 tokens",
        "count\n30\n1 200\n5",
        "expert;tokens\n0;30\n1;1 200\n2;5",
        "layer,count\n1,1200\n0,30\n2,5",
        "expert,hits\n-,tokens\n2,5\n0,30\n1,1200",
        "Run 7 of May\nexpert,ms,count\n,(ms),(tokens)\n0.0,2,30.0\n1.0,2,1200.0\n2.0,2,5.0",
        "expert,count\n-,-\n0,30\n1,1200\n2,5",
        'A title\n""\ncount\n30\n1200\n5',
        "count\ntokens\n30\n1200\n5",
        pytest.param("30\n1200" + "\n \n" * 300_000 + "5", id="blank lines"),
    ],
)
def test_separators_units_and_blank_lines_change_no_count(saved, content):
    assert read_counts(saved(content)) == [30, 1200, 5]


def test_a_mark_that_could_be_either_takes_an_option_or_another_count(saved):
    path = saved("expert;count\n0;30\n1;1.200")
    assert "1.2 with --decimal . and 1200 with --decimal ," in answer("balance", path, "--ranks", 2)
    assert answer("balance", path, "--ranks", 1, "--decimal", ",", "--json")["loads"] == [1230]
    assert read_counts(path, decimal=".") == [30, 1.2]
    assert read_counts(saved("1.200\n0.5")) == [1.2, 0.5]
    assert read_counts(saved("1.200\n1.000.000")) == [1200, 10**6]


def test_a_column_settles_whether_a_mark_separates_values(saved):
    path = saved("tokens routed\n1,234\n2,345")
    assert read_counts(path, "tokens routed") == [1234, 2345]
    assert read_counts(path, "2") == read_counts(saved("1,234\n2,345")) == [234, 345]
    assert read_counts(saved("hits\n1 234\n2 345"), "hits") == [1234, 2345]
    path = saved("1 234\n2 345")
    assert "one count or several" in answer("balance", path, "--ranks", 2, "--column", 1)


class Planted:
    """Loading it without care would make a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_a_dump_cannot_run_code(saved, tmp_path):
    path = saved({"logical_count": torch.ones(2, 2), "extra": Planted(tmp_path / "ran")})
    assert "only tensors and plain values" in answer("balance", path, "--ranks", 2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1,300\n2,200\n3", "line 3 must have as many values"),
        ("expert,count\n0,1,200\n1,2,300", "in quotes"),
        ("120 345 678 910\n100 200 300 400", "line 1 could hold one count or several values"),
        ("120 345 678", "line 1 could hold one count or several values"),
        ("0\t120 345\n1\t100 200", "line 1 could hold one count or several values"),
        ("expert count\n1 120\n2 345\n3 678", "line 2 could hold one count or several values"),
        ("tokens routed\n1,234\n2,345", "line 2 could hold one count or several values"),
        ("1,234\n2,001", "line 1 could hold one count or several values"),
        ("count\n-\n30", "line 2: a count must be a number"),
        ('// May\n{"logical_count": [1]}', "has text before its JSON"),
        ("1,20\n30\n1.5", "line 2 must have as many values"),
        ("a;count\n0;1,5\n1;2.5", "line 3: a count must be"),
        ("name,count\nfirst,\nsecond,5\nthird,6", "line 2 must have units or a count"),
        ("layer,expert,count\n0,0,1\n0,1,1\n1,0,1", "layer 1 must have a row for each of the 2"),
        ("layer,0,1\n3,1,1\n3,2,2", "line 3 repeats layer"),
        ("[[1, 2], [3]]", "as many experts in each layer"),
        ("[[1, 2], [3, true]]", "item 2 of the list at line 1: the counts must be numbers"),
        ("[1, 2]\n[3, 4]", "is a second list"),
        ('{"logical_count": [[1, NaN]]}', "expert 1 must be from 0"),
        ('{"tokens": [1, 2]}', "got the keys ['tokens']"),
        ('{"expert_load": [[1, 2]]}', "needs p2l_map"),
        ('{"expert_load": [[1, 2]], "p2l_map": [[0, 2000000000]]}', "an expert's id for each"),
        ('{"logical_count": [[1]]}\n{"logical_count": [[1, 2]]}', "line 2: must have the shape"),
        (json.dumps([[1, 2]] * 257), "layers must be from 1 to 256"),
        ("[" * 33, "nested too deeply"),
        ({"records": [], "last_physical_to_logical_map": torch.ones(1)}, "the mode stat"),
        ({"logical_count": torch.ones(1).expand(10**5, 100, 256)}, "at most 134,217,728 elements"),
        ({"logical_count": torch.ones(2), "more": bytearray(5)}, "only tensors and plain values"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(saved, content, words):
    assert words in answer("balance", saved(content), "--ranks", 2)


def test_other_zip_files_are_refused(saved):
    path = saved(torch.ones(4))
    path.write_bytes(path.read_bytes()[:-30])
    assert "damaged zip" in answer("balance", path, "--ranks", 2)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    assert "as CSV" in answer("balance", path, "--ranks", 2)
