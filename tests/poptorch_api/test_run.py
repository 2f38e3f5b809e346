"""`ipu-kit run` and `pytest --ipu-emulate`."""

import os
import subprocess
import sys

from support.cli import run_cli, run_process
from support.sdk_stand_ins import SCRIPTED

POPTORCH_PROGRAM = """
import poptorch, torch

model = torch.nn.Sequential(torch.nn.Linear(4, 4), poptorch.BeginBlock(torch.nn.Linear(4, 4), ipu_id=1))
model[0].register_forward_hook(lambda module, inputs, output: output[output > 0].sum() + output)
print("before")
try:
    poptorch.inferenceModel(model)(torch.ones(2, 4))
finally:
    print("after")
"""
POPART_PROGRAM = """
import numpy as np, popart

builder = popart.Builder()
x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 500]), "x")
weight = builder.addInitializedInputTensor(np.ones((500, 300), np.float32), "weight")
loss = builder.aiGraphcore.l1loss([builder.aiOnnx.matmul([x, weight])], 1.0)
device = popart.DeviceManager().createIpuModelDevice({})
popart.TrainingSession(builder.getModelProto(), popart.DataFlow(1, [loss]), loss, popart.Adam({}), device)
"""
WHOSE = "import importlib.util as u; print([u.find_spec(name).origin for name in ('popart', 'poptorch')])"


def program(folder, text):
    (folder / "program.py").write_text(text)
    return folder / "program.py"


def test_a_program_and_its_children_get_the_emulation_and_keep_their_arguments(tmp_path):
    text = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WHOSE!r}]); print(sys.argv[1:]); exit(7)"
    result = run_process("run", program(tmp_path, text), "--json", "--check", "-m")
    assert result.code == 7 and result.err.count("emulating") == 1
    assert result.out.count("shims") == 2 and "['--json', '--check', '-m']" in result.out


def test_the_sdk_is_left_in_place_unless_emulation_is_asked_for(tmp_path):
    paths = os.pathsep.join(filter(None, [str(SCRIPTED), os.environ.get("PYTHONPATH")]))
    path, env = program(tmp_path, WHOSE), {**os.environ, "PYTHONPATH": paths}
    assert str(SCRIPTED) in run_process("run", path, env=env).out
    assert str(SCRIPTED) not in run_process("run", "--emulate", path, env=env).out


def test_check_lists_every_problem_of_the_first_compile_and_stops(tmp_path):
    result = run_process("run", "--check", "--json", program(tmp_path, POPTORCH_PROGRAM))
    assert result.code == 1 and "before" in result.err and "after" not in result.err
    found = {problem["kind"]: problem for problem in result.json["problems"]}
    assert found["capture"]["scope"] == "0" and found["capture"]["source"].endswith("program.py:5")
    assert "deviceIterations is 1" in found["config"]["message"]


def test_a_popart_program_is_planned(tmp_path):
    result = run_process("run", "--plan", "--json", program(tmp_path, POPART_PROGRAM))
    (ipu,) = result.json["ipus"]
    assert ipu["weights"] == 500 * 300 * 4
    assert ipu["optimizer_state"] == 500 * 300 * 8 + 4  # Adam's two moments, and its count of steps


def test_a_program_that_compiles_nothing_fails_the_check(tmp_path):
    result = run_process("run", "--check", program(tmp_path, "pass"))
    assert result.code == 1 and "before it compiled" in result.err
    assert run_cli("run", tmp_path / "absent.py").code == 2


def test_pytest_binds_the_names_and_they_are_not_taken_for_the_sdk(tmp_path):
    (tmp_path / "conftest.py").write_text("import popart, poptorch.optim")
    (tmp_path / "test_own.py").write_text(
        "from ipu_kit.host.diagnosis import diagnose\n"
        "def test_doctor():\n"
        "    found = {finding.topic: finding for finding in diagnose()}\n"
        "    assert all('emulation' in found[name].message for name in ('popart', 'poptorch'))\n"
    )
    words = [sys.executable, "-m", "pytest", "-p", "ipu_kit.testing.plugin", "--ipu-emulate"]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "are emulated" in done.stdout, done.stdout
