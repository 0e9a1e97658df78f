import importlib
import pkgutil
import sys

import numpy as np
import pytest

import experiments
from experiments import fetch_data
from experiments.benchmarks import diagnostics, few_labels


def run(monkeypatch, module, *arguments):
    monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
    module.main()


def test_every_experiment_imports_and_says_what_it_is():
    for module in pkgutil.walk_packages(experiments.__path__, "experiments."):
        assert importlib.import_module(module.name).__doc__


def test_fetched_data_feeds_the_benchmark(monkeypatch, tmp_path, capsys):
    run(monkeypatch, fetch_data, tmp_path, "--sets", "wine")
    run(monkeypatch, few_labels, tmp_path, "--labels", 5, "--draws", 2, "--methods", "default")
    row = next(line for line in capsys.readouterr().out.splitlines() if "wine, 5" in line)
    assert float(row.split("|")[2]) > 85


def test_downloads_keep_the_largest_classes(monkeypatch, tmp_path):
    names = np.repeat(list("abcdefg"), [9, 1, 8, 7, 2, 6, 6])
    download = np.arange(len(names))[:, None], names
    monkeypatch.setattr(fetch_data.datasets, "fetch_openml", lambda *_, **__: download)
    run(monkeypatch, fetch_data, tmp_path, "--sets", "ecoli5")
    data = np.load(tmp_path / "ecoli5.npz")
    assert np.bincount(data["y"]).tolist() == [9, 8, 7, 6, 6]
    assert np.bincount(data["y"][data["train_5"][0]]).tolist() == [5] * 5


def test_calibration_error_by_hand():
    probs = np.array([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6], [0.4, 0.6]])
    error = diagnostics.calibration_error(probs, np.array([0, 1, 1, 1]))
    assert error == pytest.approx(0.4)
