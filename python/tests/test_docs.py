"""The examples and the links in the README and the docs. Most of Rust's are doctests."""

import os
import re
import subprocess
import textwrap

import pytest
from support import COMMANDS, DEADLINE, ROOT, Daemon, run_rust_example

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# It would take seconds to import for each example that can do without.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


def examples(page, language):
    found = re.findall(
        rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE
    )
    return list(map(textwrap.dedent, found))


def scripts(page):
    """Its shell examples that use nothing of ours but the two commands, and need no privilege."""
    others = r"\b(cargo|pip|sudo|systemctl|docker|brokerd-bridge|benches/run|python)\b"
    ours = (it for it in examples(page, "sh") if re.search(r"\bbroker(d|ctl) ", it))
    return [script for script in ours if not re.search(others, script)]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("daemon")
@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, example in enumerate(examples(page, "python"), 1)
    ],
)
def test_a_python_example_prints_what_its_comments_say(example, programs):
    expected = re.findall(r"print\(.*\)  # (.*)", example)
    prelude = "" if re.search(r"(import|from) torch", example) else WITHOUT_TORCH
    assert programs.run(prelude + example).splitlines() == expected


@pytest.mark.usefixtures("daemon")
@pytest.mark.parametrize(
    ("line", "error"), [("with frames.producer", "Empty"), ("frames.put", "ProducerLost")]
)
def test_the_first_example_ends_if_its_producer_is_killed(line, error, programs):
    example = examples(PAGES[0], "python")[0]
    killed = re.sub(rf"( +)(?={line})", r"\1__import__('signal').raise_signal(9)\n\1", example)
    _, errors = programs.start(WITHOUT_TORCH + killed).communicate(timeout=DEADLINE)
    assert error in errors.splitlines()[-1]


@pytest.mark.parametrize("page", [it for it in PAGES if scripts(it)], ids=lambda page: page.stem)
def test_the_shell_examples_print_what_their_comments_say(
    page, default_socket, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(COMMANDS), prepend=os.pathsep)
    for number, script in enumerate(scripts(page)):
        # The test starts the daemon itself, so that it can end it.
        options, rest = re.fullmatch(r"(?:brokerd ([^\n]*)&[^\n]*\n)?(.*)", script, re.S).groups()
        socket = default_socket.with_name(f"{number}.sock")
        daemon = Daemon(socket, "256MiB", "--supervise", *(options or "").split())
        monkeypatch.setenv("BROKERD_SOCKET", daemon.socket)
        try:
            # When a job of `work` ends, Linux may hang up its group, if another test has stopped
            # a process in that.
            output = subprocess.check_output(
                ["sh", "-ec", rest], text=True, timeout=DEADLINE, process_group=0
            )
        finally:
            daemon.process.terminate()
            daemon.process.wait()
        for promised in re.findall(r"^# (.*)", script, re.MULTILINE):
            assert promised in output


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("daemon")
def test_the_readme_s_rust_program_runs():
    [program] = examples(ROOT / "README.md", "rust,no_run")
    assert (ROOT / "examples/first_job.rs").read_text().endswith(f"\n\n{program}")
    run_rust_example("first_job")


def test_every_rust_example_is_a_doctest():
    library = (ROOT / "src/lib.rs").read_text()
    for page in PAGES:
        assert not examples(page, "rust.*?") or f'"../{page.relative_to(ROOT)}"' in library


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    broken, linked = [], set()
    for page in [*PAGES, ROOT / "benches/README.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
            if page == PAGES[0]:
                linked.add(target)
    assert broken == []
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def test_the_performance_page_is_short_and_shows_the_saved_figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    from cases import CASES
    from harness import page, results

    text = page.PAGE.read_text()
    assert len(text.split()) <= 2500
    assert page.filled(CASES, results.load(page.RECORD))[0] == text
