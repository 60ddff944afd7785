import re

import pytest
from support import ROOT

pytestmark = pytest.mark.usefixtures("daemon")

PAGE = (ROOT / "docs/data.md").read_text()
EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)

# They need NumPy alone, and torch would take seconds to import for each.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_example_prints_what_its_comments_say(example, programs):
    expected = re.findall(r"print\(.*\)  # (.*)", example)
    assert programs.run(WITHOUT_TORCH + example).splitlines() == expected


def test_digits_train_to_the_same_loss_as_with_torchs_loader(programs):
    pytest.importorskip("torch")
    source = (ROOT / "examples/train_digits.py").read_text()
    output = programs.run(source, PYTHONWARNINGS="ignore:This DataLoader will create")
    ours, theirs = re.findall(r"loss (\S+) accuracy (\S+)", output)
    assert ours == theirs and float(ours[1]) > 0.85
