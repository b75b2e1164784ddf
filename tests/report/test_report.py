import csv
import json
import shutil
from contextlib import chdir
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from chirpmark import ChirpmarkError
from chirpmark.cli.report import report
from chirpmark.report import page
from chirpmark.report.figures.comparison import plot_sweep_axis
from chirpmark.report.figures.example import plot_embeddings
from chirpmark.report.figures.open_set import compute_roc_curve
from chirpmark.report.figures.run import plot_group_confusion
from chirpmark.report.figures.style import use_figure_style
from chirpmark.report.latex import render_latex_table
from chirpmark.report.results import RunGroup, group_runs
from chirpmark.report.sweep_axes import find_sweep_axes
from chirpmark.report.tables import build_summary_table, compute_device_rows
from chirpmark.runs.embeddings import write_embeddings


class ParsedPage(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def read_csv_rows(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8").splitlines()))


@pytest.fixture
def skip_rendering(monkeypatch):
    monkeypatch.setattr(page, "render_figure", lambda figure, file_format: b"figure")


@pytest.mark.slow
def test_format_1_run_is_reported(release_v1):
    shutil.copytree(release_v1 / "run", release_v1 / "outputs/2020-01-02/00-00-00")
    shutil.copytree(release_v1 / "sweep", release_v1 / "multirun/2020-01-01/00-00-00")
    with chdir(release_v1):
        report()
    parsed = ParsedPage(release_v1 / "report/index.html")

    assert "simulated" in parsed.text and "Table 2" not in parsed.text
    assert all(link.startswith(("data:image/png", "#")) for link in parsed.links)
    for name in "burst", "robustness", "tiles_1", "confusion_1":
        assert (release_v1 / f"report/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    (row,) = read_csv_rows(release_v1 / "report/results.csv")
    expected = json.loads((release_v1 / "run/metrics.json").read_text())
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected)


def test_sweep_gets_figures_and_paired_tests(create_run, tmp_path, skip_rendering):
    runs = [
        create_run(
            f"dataset.bursts_per_device={size}",
            f"preproc.nm={nm}",
            unknown=["x"],
            validation=nm / 9,
        )
        for size in (20, 200)
        for nm in (2, 3)
    ]
    page.write_report([*runs, create_run("dataset.split=random")], tmp_path / "report")

    names = {file.stem for file in (tmp_path / "report/figures").iterdir()}
    assert {"overview", "accuracy", "learning_curve", "modes", "roc_det", "burst_data2"} <= names
    rows = read_csv_rows(tmp_path / "report/results.csv")
    assert [row["reference"] for row in rows] == [
        rows[1]["setting"],
        "",
        rows[3]["setting"],
        "",
        "",
    ]
    assert len(read_csv_rows(tmp_path / "report/devices.csv")) == 4 * 5 + 4


def test_learning_curve_plots_accuracy_by_training_size(create_run):
    runs = [create_run(f"dataset.bursts_per_device={n}", accuracy=n / 100) for n in (100, 20, 50)]
    (axis,) = find_sweep_axes(group_runs(runs)[0].groups)
    x, y = plot_sweep_axis(axis, "").axes[0].lines[0].get_data()
    assert list(x) == [14, 35, 70]
    assert list(y) == sorted(run.metrics["test/accuracy"] for run in runs)


def test_roc_curve_has_reported_area_and_both_operating_points(create_run):
    run = create_run(unknown=["x", "y"])
    curve = compute_roc_curve(RunGroup("", [run]))
    area = np.diff(curve.false_accept_rates) @ curve.true_accept_rates[:-1]
    assert area == pytest.approx(run.metrics["test/auc"])

    distances = run.read_predictions()["distance"]
    for name, threshold in ("accept", 1.2), ("reject", 2):
        expected = np.mean(distances[160:] < threshold), np.mean(distances[:160] < threshold)
        assert curve.operating_points[name] == pytest.approx(expected)


def test_device_rows_match_scikit_learn(create_run):
    run = create_run(unknown=["x"], accuracy=0.6)
    *rows, unknown_row = compute_device_rows(RunGroup("", [run]))
    predictions = run.read_predictions()
    precision, recall, _, counts = metrics.precision_recall_fscore_support(
        predictions["label"][:160], predictions["device"][:160], average=None
    )
    actual = [[row["precision"], row["recall"], row["bursts"]] for row in rows]
    np.testing.assert_allclose(actual, np.transpose([precision, recall, counts]))
    assert [row["mistaken for"] for row in rows] == ["b", "c", "d", "a"]
    assert unknown_row["recall"] is None
    assert unknown_row["rejected"] == np.mean(predictions["distance"][160:] >= 2)


def test_embedding_plot_separates_clusters(create_run):
    run, labels = create_run(), np.repeat(["a", "x"], 20)
    embeddings = np.random.default_rng(0).normal(5.0 * (labels == "a")[:, None], 1, (40, 50))
    write_embeddings(run.directory, embeddings, labels)
    lines = plot_embeddings(RunGroup("", [run])).axes[0].lines

    assert [line.get_label() for line in lines] == ["a", "x (unknown)"]
    assert metrics.silhouette_score(np.vstack([line.get_xydata() for line in lines]), labels) > 0.4


@pytest.mark.parametrize(
    ("name", "expected_latex"),
    [
        ("<b>x</b>", r"\textless{}b\textgreater{}x"),
        ("a_$b$", r"a\_\$b\$"),
        (r"$\input{x}$", r"\$\textbackslash{}input\{x\}\$"),
    ],
)
def test_device_name_is_escaped_in_latex_and_figures(create_run, name, expected_latex):
    (results,) = group_runs([create_run(devices=[name, "b"], accuracy=0)])
    assert expected_latex in render_latex_table(build_summary_table(results), results.title)
    with use_figure_style():
        label = plot_group_confusion(results.groups[0]).axes[0].get_xticklabels()[0]
    assert label.get_text() == name and not label.get_parse_math()


def test_device_name_is_escaped_in_html_and_csv(create_run, tmp_path, skip_rendering):
    name = "=<b>x</b>"
    page.write_report([create_run(devices=[name, "b"], accuracy=0, data={"name": name})], tmp_path)
    parsed = ParsedPage(tmp_path / "index.html")

    assert name in parsed.text and "b" not in parsed.tags
    assert read_csv_rows(tmp_path / "results.csv")[0]["hardest_device"] == f"'{name}"
    row = read_csv_rows(tmp_path / "devices.csv")[0]
    assert (row["device"], row["recall"]) == (f"'{name}", "0.0")


def test_report_replaces_only_unmodified_generated_files(create_run, tmp_path, skip_rendering):
    runs = [create_run()]
    page.write_report(runs, tmp_path)
    page.write_report(runs, tmp_path)
    (tmp_path / "table.tex").write_text("edited")
    with pytest.raises(ChirpmarkError, match=r"table\.tex"):
        page.write_report(runs, tmp_path)
    assert (tmp_path / "table.tex").read_text() == "edited"


def test_format_2_run_gets_open_set_and_embedding_figures(tmp_path, skip_rendering):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/run-v2.tar.xz", tmp_path)
    report([tmp_path / "run"], tmp_path)
    assert {"roc_det", "embeddings_1"} <= {file.stem for file in tmp_path.glob("figures/*")}
    assert "1 of 3" in ParsedPage(tmp_path / "index.html").text
