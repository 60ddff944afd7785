import re

import pytest
from support import ROOT

PAGES = ["README", "docs/python", "docs/objects", "docs/tasks"]
PAGE = "".join((ROOT / f"{page}.md").read_text() for page in PAGES)
EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("daemon")
@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_example_prints_what_its_comments_say(example, programs):
    expected = re.findall(r"print\(.*\)  # (.*)", example)
    assert programs.run(example).splitlines() == expected
