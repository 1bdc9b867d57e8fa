import base64
import csv
import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

import concap_scale as cs
from concap_scale import analysis
from concap_scale.analysis import plots
from concap_scale.analysis.given_runs import open_runs
from concap_scale.analysis.history import Measurement
from concap_scale.analysis.reporting import sections
from concap_scale.analysis.reporting.page import make_subjects
from concap_scale.files import write_output
from concap_scale.spectrum.quadrature import entropy_terms
from concap_scale.store.metadata import write_group
from concap_scale.tables import Table
from tests.frozen import frozen_folder

NAMES = ["<b>bold</b> & <img src=x>", "=1+1", r"_lr $\notacommand$"]
TITLES = ["Agreement between concepts", "Points that stand out", "Capacity", "Comparison", "Classes"]
TITLES += ["Capacity against N", "Training", "Activation patterns", "Spectrum"]
FOLDED = ["Rényi entropies", "Provenance", "Stage timings"]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

# Put after the page, in a copy: it writes down what the browser made of it.
INSPECTOR = """<script>addEventListener("load", () => {
  const all = selector => [...document.querySelectorAll(selector)];
  document.body.textContent = JSON.stringify({
    title: document.title,
    names: all("#section-3 .table:first-of-type td:first-child").map(cell => cell.innerText),
    widths: all("img").map(image => image.naturalWidth),
    closed: all("details:not([open]) h2").map(title => title.innerText),
    bold: all("b").length,
    overflow: document.documentElement.scrollWidth - innerWidth,
    targets: all("nav a").map(link => document.querySelector(link.hash + " h2").innerText),
  });
});</script>"""


def rows_of(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8"))))


@pytest.fixture(scope="module")
def written(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    analysis.report(
        trained.paths,
        folder / "page.html",
        names=NAMES,
        title="</title><b>mine</b>",
        comparison=analysis.compare(trained.paths, names=NAMES, groups=NAMES[:1] * 2 + NAMES[2:], workers=1),
        sweep=analysis.sweep(trained.paths, [50, 400], repeats=2, names=NAMES, workers=1),
        history=analysis.History([Measurement(NAMES[k], k, result) for k, result in enumerate(trained.results)]),
        patterns=[analysis.activation_patterns(trained.paths[0])],
        export=folder / "files",
        workers=1,
    )
    return folder


def test_the_page_has_everything_and_needs_nothing_else(written, trained):
    page = (written / "page.html").read_text("utf-8")
    assert re.findall("<h2>(.*)</h2>", page) == TITLES + FOLDED
    assert all(f"{r.bits:.4f}" in page and f"{r.complexity:.4f}" in page for r in trained.results)
    assert all(f"{r.sampling_error:.4f}" in page and r.reading in page for r in trained.results)
    assert "nor of another training seed" in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    embedded = {base64.b64decode(content) for content in re.findall(r'base64,([^"]*)', page)}
    assert embedded == {path.read_bytes() for path in (written / "files").glob("[!.]*")}
    rows = rows_of(written / "files/capacity.csv")
    assert [(row["run"], float(row["capacity"])) for row in rows] == [
        (name, result.bits) for name, result in zip([NAMES[0], "'=1+1", NAMES[2]], trained.results, strict=True)
    ]


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")
def test_the_page_in_a_browser(written, tmp_path):
    page = (written / "page.html").read_text("utf-8")
    assert "<script" not in page
    (tmp_path / "page.html").write_text(
        page.replace("default-src", "script-src 'unsafe-inline'; default-src") + INSPECTOR
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [*flags.split(), "disable-sync", "dump-dom", "window-size=500,900", f"user-data-dir={tmp_path}/profile"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags), (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=300).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom)[1]))
    assert (seen["title"], seen["names"], seen["bold"]) == ("</title><b>mine</b>", NAMES, 0)
    assert (seen["targets"], seen["closed"]) == (TITLES + FOLDED, FOLDED)
    assert sorted(seen["widths"]) == sorted(Image.open(path).width for path in written.glob("files/*.png"))
    assert seen["overflow"] <= 0


def test_names_stay_text_in_figures(trained):
    names = [NAMES[2], r"a\$b$", "two\nlines"]
    figure = sections.describe_renyi(make_subjects(open_runs(trained.paths, names), None)).pictures[0].figure
    drawn = [text._preprocess_math(text.get_text()) for text in figure.findobj(Text)]
    assert {(names[0], False), (names[1], False), (r"two\nlines", False)} <= set(drawn)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    cells = ["=A1", " +1", "-x", "@x", "\t=A1", 'a;"=b', -1.5, np.float64(0.1), np.int64(-2), None]
    write_output(tmp_path / "new/table.csv", Table("table", ["=header"], [cells]).csv().encode())
    assert (tmp_path / "new/table.csv").read_text().splitlines() == [
        '"\'=header"',
        '''"'=A1","' +1","'-x","'@x","\\t=A1","a;""=b",-1.5,0.1,-2,""''',
    ]


def test_the_drawn_tail_adds_up_to_the_capacity(iterated):
    for result in iterated.results:
        values, counts = sections.estimate_density(result.spectrum)
        assert len(result.eigenvalues) < len(values) < counts.sum() == pytest.approx(1200, rel=1e-3)
        assert counts @ entropy_terms(values) == pytest.approx(result.bits, abs=0.005)


def test_report_command_on_runs_that_cannot_be_compared(concap, trained, iterated, tmp_path):
    one = cs.entropy(labels=[[0]], out=tmp_path / "history/one", workers=1)
    write_group(tmp_path / "history", {"tracker": 1, "measurements": [{"name": "only", "step": 3, "run": "one"}]})
    flags = ["--out", tmp_path / "r.html", "--export", tmp_path, "--format", "pdf", "--track", tmp_path / "history"]
    status, out, error = concap("report", iterated.paths[0], one.path, *flags)
    assert (status, out) == (0, f"{tmp_path / 'r.html'}\n")
    assert "There is no comparison" in error
    top = (tmp_path / "r.html").read_text("utf-8").partition("</header>")[0]
    assert "There is no comparison" in top
    assert "are not ranked" in top
    assert (tmp_path / "convergence.pdf").read_bytes().startswith(b"%PDF")
    assert float(rows_of(tmp_path / "convergence.csv")[-1]["capacity"]) == iterated.results[0].bits
    assert rows_of(tmp_path / "training.csv")[0]["step"] == "3"


def test_report_command_makes_the_analyses(concap, trained, tmp_path):
    flags = ["--sizes", 30, "--repeats", 1, "--patterns", "--no-examples", "--name", "a", "--name", "b", "--workers", 1]
    assert concap("report", *trained.paths[:2], "--out", tmp_path / "r.html", "--export", tmp_path, *flags)[0] == 0
    assert (
        float(rows_of(tmp_path / "divergence.csv")[0]["divergence"])
        == cs.divergence(*trained.paths[:2], workers=1).bits
    )
    assert [row["run"] for row in rows_of(tmp_path / "sweep.csv")] == ["a", "b"]
    assert [row["run"] for row in rows_of(tmp_path / "patterns.csv")] == list("aaabbb")
    assert not list(tmp_path.glob("agreement*"))


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_the_runs_of_a_release_compare_and_report(release, tmp_path):
    run = frozen_folder(release) / "finished"
    found = analysis.compare([run, run], names=["a", "b"], workers=1)
    assert found.to_dict()["sampling_error"] == [None, None]
    assert found.capacity[0] == pytest.approx(cs.open_run(run).result.bits, abs=0.002)
    page = analysis.report(run, tmp_path / "page.html", examples=False).read_text("utf-8")
    assert cs.open_run(run).result.sampling_error_reason in html.unescape(page)


def test_bad_outputs_are_refused(trained, tmp_path):
    (tmp_path / "file").touch()
    for options, message in [
        ({"out": tmp_path / "weights.pt"}, r"End it in \.html"),
        ({"out": tmp_path / "file/page.html"}, "Cannot write"),
        ({"out": trained.paths[0] / "page.html"}, "only read"),
        ({"export": tmp_path / "file"}, "Cannot write"),
        ({"figure_format": "gif"}, "--format"),
    ]:
        with pytest.raises(cs.InputError, match=message):
            analysis.report(trained.paths, **{"out": tmp_path / "page.html"} | options)
    with pytest.raises(cs.InputError, match=r"End it in \.png"):
        plots.save_figure(plots.new_figure()[0], tmp_path / "figure.doc")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
