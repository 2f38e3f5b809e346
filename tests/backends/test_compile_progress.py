import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.sdk_stand_ins import SCRIPTED, STRICT, popart_from
from support.small_models import emulated, mlp, rows

import ipu_kit as ik


def assert_all_ended(pid_file):
    def is_running(pid):
        state = subprocess.run(
            ["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True
        ).stdout.strip()
        return state[:1] not in ("", "Z")

    deadline = time.monotonic() + 30
    while any(map(is_running, pid_file.read_text().split())):
        assert time.monotonic() < deadline, "a process of the compile is still running"
        time.sleep(0.05)


@pytest.fixture
def compile_(tmp_path, monkeypatch):
    """Compiles with a scripted compiler. `heard` collects the figures that reach the logger."""

    def run(script, on_progress=None, **options):
        def logger(progress, total):
            run.heard.append(progress)
            (tmp_path / f"heard-{progress}").touch()
            if on_progress:
                on_progress(progress)

        monkeypatch.setenv("SCRIPTED_COMPILE", script)
        options = {"compile_timeout": 120, "cache_path": tmp_path / "cache", **options}
        strategy = ik.IpuStrategy(device="offline", compilation_progress_logger=logger, **options)
        return strategy.build(mlp(), rows(2)[:1])

    run.heard = []
    monkeypatch.setenv("SCRIPTED_FOLDER", str(tmp_path))
    with popart_from(SCRIPTED):
        yield run
    if (tmp_path / "pids").exists():
        assert_all_ended(tmp_path / "pids")


def test_each_line_is_heard_before_the_compiler_goes_on(compile_):
    compile_("3 ack 3 40 ack 39 77 ack 100")
    assert compile_.heard == [0, 3, 40, 77, 99, 100]


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ("50 100 oom", ik.DeviceError, r"(?s)does not fit.*826928 bytes.*micro_batch_size.*recompute"),
        ("50 crash", ik.DeviceError, r"(?s)crashed with signal.*last words"),
        ("50 killed", ik.MachineFault, "killed"),
        ("50 link", ik.MachineFault, "link 3 is down"),
    ],
)
def test_a_failed_compile_never_reaches_the_total_or_the_cache(compile_, tmp_path, script, error, message):
    with pytest.raises(ik.DeviceError, match=message) as raised:
        compile_(script)
    assert type(raised.value) is error
    assert 50 <= compile_.heard[-1] < 100
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]


@pytest.fixture
def ctrl_c():
    """A background job inherits SIGINT as ignored, and Python then installs no handler."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def test_a_stall_is_warned_of_and_then_timed_out(compile_):
    memory = "Host memory: .* GB free of .* the compiler holds" if sys.platform == "linux" else ""
    with pytest.warns(ik.IpuKitWarning, match=f"stalled at.*{memory}"), pytest.raises(
        ik.DeviceError, match="compile_timeout"
    ):
        compile_("12 hang", compile_stall_warning=0.3, compile_timeout=2)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_the_compiler(compile_):
    with pytest.raises(KeyboardInterrupt):
        compile_(
            "12 hang", on_progress=lambda progress: progress == 12 and os.kill(os.getpid(), signal.SIGINT)
        )


def test_the_compiler_ends_with_a_killed_parent(tmp_path):
    program = (
        "import os, pathlib, sys\n"
        "from ipu_kit.host.devices import Device\n"
        "from ipu_kit.backends.popart.compile_watch import compile_in_child\n"
        "from ipu_kit.backends.executable import Program\n"
        "from ipu_kit.host.progress import CompileProgress\n"
        "progress = CompileProgress(lambda *_: os.kill(os.getpid(), 9))\n"
        "here = pathlib.Path.cwd()\n"
        "program = Program([], 1, None, None, {}, {}, [])\n"
        "compile_in_child(program, here / 'm', Device('offline', 1, 'ipu2'), here, progress)"
    )
    environment = {
        **os.environ,
        "PYTHONPATH": str(SCRIPTED),
        "SCRIPTED_COMPILE": "5 hang",
        "SCRIPTED_FOLDER": str(tmp_path),
    }
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment).returncode
        == -signal.SIGKILL
    )
    assert_all_ended(tmp_path / "pids")


def test_the_emulators_progress_rises_through_real_work_to_the_total():
    heard = []
    emulated(compilation_progress_logger=lambda *figures: heard.append(figures)).build(
        mlp(), rows(2)[:1]
    ).close()
    assert heard == sorted(set(heard))
    assert (heard[0], heard[-1]) == ((0, 100), (100, 100))
    assert len(heard) > 5


def test_off_a_terminal_progress_is_a_few_lines_on_stderr(capfd):
    ik.IpuStrategy(device="emulator").build(mlp(), rows(2)[:1]).close()
    out, err = capfd.readouterr()
    assert (out, 2 <= len(err.splitlines()) <= 5, "\r" in err) == ("", True, False)
    assert err.splitlines()[-1].startswith("Compiling: 100%")


def test_the_ipu_model_prints_live_lines(capfd):
    with popart_from(STRICT), open(2, "w", closefd=False, buffering=1) as real_stderr:
        captured, sys.stderr = sys.stderr, real_stderr
        try:
            session = emulated(device="ipu_model").build(mlp(), rows(2)[:1])
        finally:
            sys.stderr = captured
    assert session.device.kind == "ipu_model"
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) > 5
    assert all(line.startswith("Compiling: ") for line in lines)


def test_no_temporary_file_outlives_its_session(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    session = emulated().build(mlp(), rows(2)[:1])
    assert [Path(path).name for path in tmp_path.glob("ipu_kit-*/*")] == ["model.onnx"]
    del session
    assert not list(tmp_path.glob("ipu_kit-*"))
