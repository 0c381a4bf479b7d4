"""The documentation's code blocks and the example scripts run."""

import doctest
import re

import pytest

from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if "```py" in page.read_text()], ids=lambda page: page.name)
def test_documentation_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code in re.findall(r"```(python|pycon)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, namespace)
        else:
            doctest_case = doctest.DocTestParser().get_doctest(code, namespace, page.name, None, 0)
            assert doctest.DocTestRunner().run(doctest_case, clear_globs=False).failed == 0
            namespace = doctest_case.globs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace(",", "").replace(" ", "-") for heading in headings], (
            anchor
        )


@pytest.mark.parametrize(
    ("name", "output_pattern"),
    [
        ("train_digits", r"epoch 10: validation F1 0\.9.*macro avg"),
        ("stance", r"stance score: 0\.6857"),
        ("with_tensorboard", r"logged 34 scores.*0\.9"),
        ("with_lightning", r"'val_f1': tensor\(0\.9"),
        ("with_ignite", r"epoch 3: F1 0\.9"),
        ("with_huggingface", r"eval_f1.*micro avg"),
    ],
)
def test_example_scripts_print_expected_output(name, output_pattern, tmp_path):
    assert re.search(output_pattern, run_python(ROOT / "examples" / f"{name}.py", cwd=tmp_path), re.DOTALL)


def test_benchmark_runs_and_results_match():
    script = (
        "from benchmarks import timing, updates as u; timing.ROUND_COUNT = 1;"
        "inputs = u.make_logits(50, 3), u.make_label_pairs(50, 3),"
        " u.make_probabilities(50), u.make_probabilities(50, 3);"
        "u.benchmark_updates('small', inputs, 'cpu')"
    )
    assert re.search(r"geometric mean.*\dx", run_python("-c", script))
