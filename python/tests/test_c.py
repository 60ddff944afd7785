"""libbrokerd as it is installed: programs in C and C++, built outside the checkout.

They run under the address and undefined-behaviour sanitizers, which see the programs' code and
all allocations, but not the library's own reads and writes.
"""

import os
import re
import shutil
import signal
import subprocess

import brokerd
import pytest
from support import DEADLINE, ROOT, assert_drains, built_by_cargo, in_arena
from test_docs import examples

pytestmark = [
    pytest.mark.install,
    pytest.mark.timeout(900),
    pytest.mark.usefixtures("daemon"),
    pytest.mark.skipif(
        not (shutil.which("c++") and shutil.which("pkg-config")), reason="needs c++ and pkg-config"
    ),
]

PROGRAMS = ROOT / "crates/c/tests/programs"
GUIDE = ROOT / "docs/c.md"
COMPILERS = {".c": ["cc", "-std=c11"], ".cpp": ["c++", "-std=c++17"]}
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def run(*command, timeout=DEADLINE, cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Installation:
    def __init__(self, directory):
        self.built = built_by_cargo("libbrokerd_c.so", "test", "--test=abi", "--no-run").parent
        self._directory, self.prefix = directory, directory / "prefix"
        run(ROOT / "packaging/install-c", "before-a-move", cwd=directory, BUILT=self.built)
        (directory / "before-a-move").rename(self.prefix)
        self.lib = self.prefix / "lib"
        shutil.copy(PROGRAMS / "check.h", directory)

    def flags(self, *options):
        return run(
            "pkg-config", *options, "brokerd", PKG_CONFIG_PATH=self.lib / "pkgconfig"
        ).split()

    def compile(self, source, libraries=None):
        program = self._directory / source.name.replace(".", "-")
        if not program.exists():
            libraries = libraries or [*self.flags("--libs"), f"-Wl,-rpath,{self.lib}"]
            options = [*STRICT, *SANITIZERS, "-pthread", *self.flags("--cflags")]
            copy = shutil.copy(source, self._directory)
            run(*COMPILERS[source.suffix], *options, copy, *libraries, "-o", program, timeout=300)
        return program


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("c"))


@pytest.fixture
def launch():
    started = []

    def launch(*command):
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("source", "scenario"),
    [
        pytest.param(source, scenario, id=scenario)
        for source in (PROGRAMS / "library.c", PROGRAMS / "wrapper.cpp")
        for scenario in re.findall(r"^SCENARIO\((\w+)\)", source.read_text(), re.MULTILINE)
    ],
)
@pytest.mark.arena("256MiB", "--spill-size", "0")
def test_a_scenario_passes(installed, source, scenario):
    run(installed.compile(source), scenario)


@pytest.mark.parametrize("before", [0, 3000])
def test_the_claim_of_a_killed_consumer_comes_again(installed, launch, before):
    jobs = brokerd.Queue(64, name="jobs")
    consumer = launch(installed.compile(PROGRAMS / "library.c"), "hold_a_claim")
    for job in [b"job"] * before + [b"hold"]:
        jobs.put(job, timeout=DEADLINE)
    assert consumer.stdout.readline() == "holding\n"
    assert jobs.empty()
    consumer.kill()
    claim = jobs.claim(timeout=DEADLINE)
    with claim as job:
        assert (job, claim.attempt) == (b"hold", 2)
    assert_drains()


def test_a_program_outlives_its_daemon(installed, launch, daemon):
    program = launch(installed.compile(PROGRAMS / "library.c"), "outlive_the_daemon")
    assert program.stdout.readline() == "connected\n"
    daemon.kill()
    assert program.wait(DEADLINE) == 0


def test_a_timeout_holds_while_the_daemon_is_stopped_and_leaves_no_thread(
    installed, launch, daemon
):
    program = launch(installed.compile(PROGRAMS / "library.c"), "outlast_a_stopped_daemon")
    assert program.stdout.readline() == "connected\n"
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert program.stdout.readline() == "timed out\n"
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    brokerd.Queue(name="q").put(b"resumed")
    assert program.wait(DEADLINE) == 0


def test_a_program_goes_on_after_dlclose(installed):
    run(installed.compile(PROGRAMS / "unload.c", ["-ldl"]), installed.lib / "libbrokerd.so.0")


def test_the_static_library_has_only_our_symbols_and_runs_the_c_example(installed):
    archive = installed.lib / "libbrokerd.a"
    symbols = run("nm", "--extern-only", "--defined-only", "--format=just-symbols", archive).split()
    assert symbols and all(name.startswith("brokerd_") for name in symbols)

    flags = [archive if it == "-lbrokerd" else it for it in installed.flags("--libs", "--static")]
    program = installed.compile(ROOT / "examples/pipeline.c", flags)
    assert "libbrokerd" not in run("readelf", "--dynamic", program)
    assert run(program) == "100 frames: the sums are right\n"
    assert_drains()


def test_the_cpp_example_runs(installed):
    assert run(installed.compile(ROOT / "examples/pipeline.cpp")) == "50 of 50 means are right\n"


def test_python_reads_frames_from_cpp_in_place(installed, launch, programs):
    camera = installed.compile(ROOT / "examples/frames.cpp")
    first = launch(camera)
    output = programs.run((ROOT / "examples/frames.py").read_text())
    assert (output, first.wait(DEADLINE)) == ("30 frames of (480, 640, 3) uint8", 0)

    launch(camera)
    assert in_arena(brokerd.Queue(4, name="camera").get(timeout=DEADLINE))


@pytest.mark.parametrize(
    ("name", "example"),
    [
        pytest.param(f"guide{number}.{language}", example, id=f"{language}-{number}")
        for language in ("c", "cpp")
        for number, example in enumerate(examples(GUIDE, language), 1)
    ],
)
def test_an_example_of_the_guide_prints_what_it_says(installed, tmp_path, name, example):
    (tmp_path / name).write_text(example)
    output = run(installed.compile(tmp_path / name))
    assert output.splitlines() == re.findall(r"// prints (.*)", example) != []


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_cmake_finds_both_libraries(installed, tmp_path):
    [project] = examples(GUIDE, "cmake")
    static = "add_executable(alone pipeline.c)\ntarget_link_libraries(alone brokerd::static)\n"
    (tmp_path / "CMakeLists.txt").write_text(project + static)
    shutil.copy(ROOT / "examples/pipeline.c", tmp_path)
    run("cmake", "-B", "build", cwd=tmp_path, CMAKE_PREFIX_PATH=installed.prefix)
    run("cmake", "--build", "build", cwd=tmp_path)
    for program in ("pipeline", "alone"):
        assert "right" in run(tmp_path / "build" / program)


@pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="needs dpkg-dev")
def test_the_debian_packages_build_a_program(installed, tmp_path):
    runtime, dev = run(ROOT / "packaging/build-deb-c", tmp_path, BUILT=installed.built).split()
    assert "libc6 (>=" in run("dpkg-deb", "--field", runtime, "Depends")
    assert run("dpkg-deb", "--field", dev, "Depends").startswith("libbrokerd0 (= ")
    for package in (runtime, dev):
        run("dpkg-deb", "--extract", package, tmp_path / "root")

    [found] = tmp_path.glob("root/usr/lib/*/pkgconfig")
    flags = run("pkg-config", "--cflags", "--libs", "brokerd", PKG_CONFIG_PATH=found).split()
    source = tmp_path / "root/usr/share/doc/libbrokerd-dev/pipeline.c"
    run("cc", source, *flags, "-o", tmp_path / "pipeline")
    assert "right" in run(tmp_path / "pipeline", LD_LIBRARY_PATH=found.parent)
