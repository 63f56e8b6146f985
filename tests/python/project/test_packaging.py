"""What users build and install, away from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys

import pytest
from paths import ROOT


def run(*line, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, line)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_cpp_program_finds_the_installed_package(tmp_path):
    run(
        "cmake",
        "--install",
        ROOT / "build/python",
        "--component",
        "cpp",
        "--prefix",
        tmp_path / "a",
    )
    (tmp_path / "a").rename(tmp_path / "moved")
    run(
        "cmake",
        "-S",
        ROOT / "examples/cpp",
        "-B",
        tmp_path,
        f"-DCMAKE_PREFIX_PATH={tmp_path}/moved",
    )
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "round_trip") == "combined: 3 30\nrestored 32 tokens: 32 to 63\n"


def install_and_ask_doctor(folder, requirement, **variables):
    """A fresh environment, which sees this one's dependencies but not its tokenferry."""
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", "--no-deps", requirement, **variables)
    packages = next((folder / "env").glob("lib/python*/site-packages"))
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    where = run(
        folder / "env/bin/python", "-c", "import tokenferry as t; print(t.__file__)", cwd=folder
    )
    assert where.startswith(str(packages))
    assert (packages / "tokenferry/_native.pyi").exists()
    return json.loads(run(folder / "env/bin/tokenferry", "doctor", "--json", cwd=folder))


@pytest.mark.slow
def test_a_wheel_works_outside_the_checkout(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    report = install_and_ask_doctor(tmp_path, next(tmp_path.glob("*.whl")))
    assert report["versions"]["cuda_runtime"] or not shutil.which("nvcc")


@pytest.mark.slow
def test_a_git_url_installs_without_nvcc(tmp_path):
    hide_toolkit = "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"
    report = install_and_ask_doctor(
        tmp_path, f"git+{ROOT.as_uri()}", CMAKE_ARGS=hide_toolkit, TOKENFERRY_CUDA="AUTO"
    )
    assert "no CUDA support" in report["no_gpu_because"]


@pytest.mark.slow
def test_the_demo_answers_from_its_context():
    printed = run("make", "demo", cwd=ROOT)
    assert "Walrus" in printed
    assert "16 of 32 on rank 0" in printed
