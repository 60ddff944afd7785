"""Every Python example in the README and the docs."""

import re
import textwrap

import pytest
from support import ROOT

EXAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
EXAMPLES = [
    pytest.param(example, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, example in enumerate(EXAMPLE.findall(page.read_text()), 1)
]

# It would take seconds to import for each example that can do without.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


@pytest.mark.usefixtures("daemon")
@pytest.mark.parametrize("example", EXAMPLES)
def test_the_example_prints_what_its_comments_say(example, programs):
    expected = re.findall(r"print\(.*\)  # (.*)", example)
    prelude = "" if re.search(r"(import|from) torch", example) else WITHOUT_TORCH
    assert programs.run(prelude + textwrap.dedent(example)).splitlines() == expected
