"""Tables of runs, as spreadsheets save them."""

import numpy as np
import pytest

from tests.scaling.ladders import save_table
from torchtitan.errors import InputError
from torchtitan.scaling.table import read_runs

PLAIN = "parameters,tokens,loss\n124000,1200000000,3.125\n1500000,30000000,2.5\n"
FORMS = {
    "a byte-order mark and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "decimal commas": b"parameters;tokens;loss\n124.000;1,2E+09;3,125\n1.500.000,00;30.000.000;2,5\n",
    "quoted thousands": b'parameters,tokens,loss\n"124,000",1.2E+09,3.125\n"1,500,000","3,00,00,000",2.50\n',
    "spaces": "parameters;tokens;loss\n124\u202f000;1\xa0200\xa0000\xa0000;3,125\n1'500'000;30 000 000;2,5".encode(),
    "suffixes": b"parameters, tokens, loss\n124k, 1.2B, 3.125\n1.5 M, 30M, 2.5\n",
    "another order": b"Loss ,TOKENS,Parameters,,\n\n2.5,3e7,1500000,,\n,,,,\n3.125,1.2e9,124000,,\n",
    "Windows-1252": "Größe;parameters;tokens;loss\nS;124\xa0000;1,2E+09;3,125\nM;1,5M;30M;2,5\n".encode("cp1252"),
    "a title": b"sep=,\nOur ladder,,\n\n" + PLAIN.encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_runs(tmp_path, form):
    (tmp_path / "runs.csv").write_bytes(FORMS[form])
    runs = read_runs(tmp_path / "runs.csv")
    assert np.array([runs.parameters, runs.tokens, runs.loss]).tolist() == [[124e3, 1.5e6], [1.2e9, 3e7], [3.125, 2.5]]


FAULTS = {
    "has no runs": "parameters,tokens,loss\n",
    "no column named loss": PLAIN.replace("loss", "perplexity"),
    "no column named parameters, only 'size'": PLAIN.replace("parameters", "size"),
    "more than one column named 'loss'": PLAIN.replace("loss", "loss,Loss"),
    "line 2: parameters is '124.000'": PLAIN.replace("124000", "124.000"),
    "line 2: parameters is '1,24'": PLAIN.replace("124000", '"1,24"'),
    "line 3: tokens is ''": PLAIN.replace("30000000", ""),
    "line 3: loss is '-2.5'": PLAIN.replace("2.5", "-2.5"),
    "line 3: loss is '2.500'": "parameters;tokens;loss\n1e6;1e9;3,125\n2e6;1e9;2.500\n",
    "line 2: the row has 4 cells": PLAIN.replace("3.125", "3,125"),
    "different held-out sets.*'c4', 'pile'": "parameters,tokens,loss,Held-out set\n1e6,1e9,3,c4\n2e6,1e9,2,pile\n",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(tmp_path, fault):
    (tmp_path / "runs.csv").write_text(FAULTS[fault])
    with pytest.raises(InputError, match=fault):
        read_runs(tmp_path / "runs.csv")


def test_further_columns_are_used_or_named(tmp_path):
    results = [(0.1, 0, 3.0), (0.1, 1, 3.2), (0.2, 0, 2.9), (0.2, 1, 3.5), (0.4, 0, 2.0), (0.4, 1, "NaN"), (0.8, 0, "")]
    rows = [(f"run{at}", 1e6, 1e9, 9e15, *result) for at, result in enumerate(results)]
    runs = read_runs(save_table(tmp_path / "runs.csv", rows, "name,parameters,tokens,FLOPs,lr,seed,loss"))
    assert runs.loss == pytest.approx([3.1]) and runs.flops_per_token(1e6) == pytest.approx(9e6)
    notes = " ".join(runs.notes)
    assert "'name', 'lr'" in notes and "setting: line 7." in notes and "left out: line 8." in notes


@pytest.mark.parametrize("column", ["validation.dataset_path", "Val set name", "model.tokenizer_path", "eval-corpus"])
def test_a_held_out_set_is_known_by_a_keys_name_too(tmp_path, column):
    rows = [(1e6, 1e9, 3, "c4"), (2e6, 1e9, 2, "pile")]
    with pytest.raises(InputError, match="different held-out sets"):
        read_runs(save_table(tmp_path / "runs.csv", rows, f"parameters,tokens,loss,{column}"))


def test_a_measured_column_does_not_keep_seeds_apart(tmp_path):
    results = [(1.5, 0.1, 0, 3.0), (1.6, 0.1, 1, 3.2), (1.6, 0.2, 0, 2.9), (1.7, 0.2, 1, 3.5), (1.8, 0.4, 0, 3.3)]
    rows = [(1e6, 1e9, *result) for result in results]
    runs = read_runs(save_table(tmp_path / "runs.csv", rows, "parameters,tokens,hours,lr,seed,loss"))
    assert runs.loss == pytest.approx([3.1])


def test_a_huge_loss_with_the_tables_decimal_mark_is_read(tmp_path):
    assert read_runs(save_table(tmp_path / "runs.csv", [(1e6, 1e9, 3.1), (2e6, 1e9, 3051.7)])).loss[1] == 3051.7
