import re

import pytest
from support import ROOT

PAGE = "".join((ROOT / f"docs/{page}.md").read_text() for page in ["python", "objects", "tasks"])
EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("daemon")
@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_example_prints_what_its_comments_say(example, programs):
    expected = re.findall(r"print\(.*\)  # (.*)", example)
    assert programs.run(example).splitlines() == expected
