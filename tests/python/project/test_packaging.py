"""What users build and install, away from the checkout."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from concurrent.futures import ThreadPoolExecutor

import nanobind
import pytest
from hosts import INTERFACE, Hosts
from paths import ROOT
from tiny_models import make_model, make_tokenizer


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


def test_the_bindings_keep_to_the_stable_abi_that_the_wheel_needs():
    folders = [
        ROOT / "src",
        ROOT / "include",
        nanobind.include_dir(),
        sysconfig.get_path("include"),
    ]
    defines = ["Py_LIMITED_API=0x030B0000", "NB_BACKEND_MODULE=nanobind_backend", 'TF_VERSION=""']
    line = ["c++", "-std=c++20", "-fsyntax-only", "-xc++", os.devnull]
    line += [f"-I{folder}" for folder in folders] + [f"-D{define}" for define in defines]
    run(*line, *(f"--include={source}" for source in sorted(ROOT.glob("bindings/*.cpp"))))


def install(folder, requirement, dependencies, **variables):
    """A fresh environment, which sees the packages in `dependencies` but not their tokenferry."""
    run(sys.executable, "-m", "venv", folder / "env")
    run(
        folder / "env/bin/pip", "install", "--no-deps", requirement, "nanobind-backend", **variables
    )
    packages = next((folder / "env").glob("lib/python*/site-packages"))
    (packages / "dependencies.pth").write_text(str(dependencies))
    where = run(
        folder / "env/bin/python", "-c", "import tokenferry as t; print(t.__file__)", cwd=folder
    )
    assert where.startswith(str(packages))
    assert (packages / "tokenferry/_native.pyi").exists()
    return folder / "env/bin"


def ask_doctor(programs):
    return json.loads(run(programs / "tokenferry", "doctor", "--json", cwd=programs.parent))


@pytest.fixture(scope="module")
def wheel():
    run("make", "wheel", cwd=ROOT, TOKENFERRY_CUDA="AUTO")
    return max((ROOT / "dist").glob("*.whl"), key=lambda path: path.stat().st_mtime)


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(tmp_path_factory.mktemp("wheel"), wheel, site.getsitepackages()[0])


@pytest.mark.slow
def test_the_wheel_serves_every_python_and_holds_the_cuda_images(wheel, from_wheel):
    assert "-cp311-abi3-manylinux" in wheel.name
    if not ask_doctor(from_wheel)["versions"]["cuda_runtime"]:
        assert not shutil.which("nvcc")
        return
    module = zipfile.ZipFile(wheel).read("tokenferry/_native.abi3.so")
    images = set(re.findall(rb"-arch sm_(\d+)", module))  # ptxas notes its options in each.
    assert images >= {b"80", b"90", b"100", b"120"}


@pytest.mark.slow
def test_the_wheel_answers_with_no_compiler(from_wheel, tmp_path):
    make_model("qwen3_moe").save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    line = ["run", "--model", tmp_path, "--prompt=When?", "--max-new-tokens=8", "--json"]
    bare = {"cwd": tmp_path, "PATH": str(from_wheel)}
    one, two = (run(from_wheel / "tokenferry", *line, f"--ranks={n}", **bare) for n in (1, 2))
    assert json.loads(two)["new_tokens"] > 0
    assert json.loads(two)["answer"] == json.loads(one)["answer"]


@pytest.mark.slow
def test_the_wheel_spans_two_hosts(from_wheel, tmp_path):
    with Hosts(2) as hosts, ThreadPoolExecutor(2) as threads:

        def node(host):
            line = ["env", f"PATH={from_wheel}", "python", "-m", "torch.distributed.run"]
            line += ["--nnodes=2", f"--node-rank={host}", f"--master-addr={hosts.address(0)}"]
            line += [ROOT / "examples/moe_layer.py"]
            return run(*hosts.command(host, line), cwd=tmp_path, GLOO_SOCKET_IFNAME=INTERFACE)

        assert all("its result is right" in printed for printed in threads.map(node, range(2)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_the_wheel_restores_a_prompt_in_vllm(wheel, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/python/integrations/vllm")
    import vllm_checks
    import vllm_models
    import vllm_server

    programs = install(tmp_path, wheel, *vllm_server.ENVIRONMENT.glob("lib/python*/site-packages"))
    _, script = (vllm_server.ENVIRONMENT / "bin/vllm").read_text().split("\n", 1)
    (programs / "vllm").write_text(f"#!{programs}/python\n{script}")
    (programs / "vllm").chmod(0o755)
    monkeypatch.setattr(vllm_server, "ENVIRONMENT", programs.parent)
    arguments = [*vllm_checks.PRECISE, *vllm_server.connector(capacity="64MiB")]
    model = vllm_models.llama(tmp_path / "model")
    with vllm_server.Server(model, tmp_path / "log", *arguments) as server:
        vllm_checks.assert_restores(server, vllm_checks.prompt(1))


@pytest.mark.slow
def test_a_git_url_installs_without_nvcc(tmp_path):
    hide_toolkit = "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"
    variables = {"CMAKE_ARGS": hide_toolkit, "TOKENFERRY_CUDA": "AUTO"}
    programs = install(tmp_path, f"git+{ROOT.as_uri()}", site.getsitepackages()[0], **variables)
    assert "no CUDA support" in ask_doctor(programs)["no_gpu_because"]


@pytest.mark.slow
def test_the_demo_answers_from_its_context():
    printed = run("make", "demo", cwd=ROOT)
    assert "Walrus" in printed
    assert "16 of 32 on rank 0" in printed
