import re
from pathlib import Path

import pytest
from helpers import import_source

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            pytest.param(f"docs/{name}.md", marks=pytest.mark.integration)
            for name in ("codecs", "emulator", "kernels", "launch", "overlap")
        ),
    ],
)
def test_the_examples_run(tmp_path, page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert "assert " in "".join(examples)
    import_source(tmp_path, "page", "\n".join(examples))


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
