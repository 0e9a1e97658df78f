import inspect
import re
from pathlib import Path

import matplotlib
import pytest

import jinforeg as jr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page):
    matplotlib.use("agg")
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists()
    for module in re.findall(r"-m experiments\.([\w.]*\w)", text):
        assert (ROOT / "experiments" / f"{module.replace('.', '/')}.py").exists()


def test_the_reference_has_every_public_name_and_argument():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in jr.__all__:
        assert f"`{name}" in reference
        value = getattr(jr, name)
        if inspect.isfunction(value) or name.endswith("Classifier"):
            listed = re.search(rf"`{name}\((.*?)\)`", reference)[1]
            assert re.findall(r"(?:^|, )(\w+)", listed) == list(inspect.signature(value).parameters)
