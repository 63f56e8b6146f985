"""A real `vllm serve` on loopback, from the environment that scripts/vllm-env.sh makes."""

import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import openai
from paths import ROOT

ENVIRONMENT = Path(os.environ.get("TOKENFERRY_VLLM_ENV") or ROOT / "build/vllm")
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fetch(url, method, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    with _LOOPBACK.open(request, timeout=120) as response:
        return response.read().decode()


def connector(role="kv_both", **options):
    config = {
        "kv_connector": "TokenferryConnector",
        "kv_connector_module_path": "tokenferry.integrations.vllm",
        "kv_role": role,
        "kv_connector_extra_config": options,
    }
    return ["--kv-transfer-config", json.dumps(config, default=str)]


_AHEAD = """
def install():
    from vllm.platforms.cpu import CpuPlatform

    def check(config, usual=CpuPlatform.check_and_update_config):
        usual(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(check)
"""


def plug_in(folder, name, source):
    """Variables under which each of vLLM's processes calls the `install` that `source` defines."""
    (folder / f"{name}.py").write_text(source)
    (info := folder / f"{name}-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{name} = {name}:install\n")
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


def as_on_a_gpu(folder):
    """Variables that put the worker in the scheduler's process, and switch asynchronous scheduling
    on. vLLM's CPU platform always switches that off, so this writes a plug-in into `folder`."""
    return plug_in(folder, "ahead", _AHEAD) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


class DidNotStart(Exception):
    """Its message is the log."""

    @property
    def reason(self):
        """The first error, since later ones only say that another process has failed."""
        lines = [line for line in str(self).splitlines() if " WARNING " not in line]
        found = re.search(r"\w*(Error|Exception|InvalidArgument): .*", "\n".join(lines))
        return found[0] if found else "".join(lines[-1:])


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    logprobs: list[float]
    cached: int


class Process:
    """A program that serves HTTP on `port`. It starts at once and in the background."""

    def __init__(self, command, log, variables, port):
        self.log = Path(log)
        self.url = f"http://127.0.0.1:{port}"
        with self.log.open("w") as output:
            self._process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.session = self._process.pid
        self._killed = False

    def wait_for(self, path):
        deadline = time.monotonic() + 800
        try:
            while self._process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    self.call(path, "GET")
                    return
                time.sleep(0.25)
            raise DidNotStart(self.log.read_text())
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """As a service manager would."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(60)
        self.kill()

    def kill(self):
        if not self._killed:  # Later the id may be another's.
            with suppress(ProcessLookupError):
                os.killpg(self.session, signal.SIGKILL)
        self._killed = True
        self._process.wait()

    def call(self, path, method="POST", body=None):
        return fetch(self.url + path, method, body)


class Server(Process):
    """Entering it waits until it serves."""

    def __init__(self, model, log, *arguments, environment=None, drains=True):
        if not (ENVIRONMENT / "bin/vllm").exists():
            raise DidNotStart(f"{ENVIRONMENT} has no vLLM; scripts/vllm-env.sh installs one")
        port = free_port()
        command = [ENVIRONMENT / "bin/vllm", "serve", model, "--host=127.0.0.1", f"--port={port}"]
        command += ["--served-model-name=model", "--enable-prompt-tokens-details"]
        command += [*["--shutdown-timeout=30"] * drains, *arguments]
        variables = {
            "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache.
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": "1",
        }
        super().__init__(command, log, variables | (environment or {}), port)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def __enter__(self):
        self.wait_for("/health")
        return self

    def __exit__(self, *exception):
        self.stop()

    def schedules_ahead(self):
        info = json.loads(self.call("/server_info?config_format=json", "GET"))
        return info["vllm_config"]["scheduler_config"]["async_scheduling"]

    def metric(self, name, **labels):
        found = re.findall(rf"^vllm:{name}(\S*) (\S+)$", self.call("/metrics", "GET"), re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for has, value in found if all(one in has for one in wanted))

    def forget(self, external=False):
        """Empties vLLM's own cache. It refuses while a request holds blocks, so this waits."""
        deadline = time.monotonic() + 30
        path = f"/reset_prefix_cache?reset_external={str(external).lower()}"
        while not json.loads(self.call(path))["success"]:
            if time.monotonic() > deadline:
                raise TimeoutError("blocks are still held")
            time.sleep(0.005)

    def drain(self):
        """Until neither a request nor a save holds a block."""
        deadline = time.monotonic() + 30
        while self.metric("kv_cache_usage_perc"):
            if time.monotonic() > deadline:
                raise TimeoutError("blocks are still held")
            time.sleep(0.005)

    def complete(self, prompt, count=8, model="model", engine=None, **body):
        response = self.client.completions.create(
            model=model,
            prompt=prompt,
            max_tokens=count,
            temperature=0,
            logprobs=0,
            extra_body={"ignore_eos": True, "return_token_ids": True} | body,
            extra_headers={} if engine is None else {"X-data-parallel-rank": str(engine)},
        )
        choice = response.choices[0]
        return Answer(choice.token_ids, choice.logprobs.token_logprobs, cached_tokens(response))


def cached_tokens(response):
    details = response.usage.prompt_tokens_details
    return details.cached_tokens if details else 0
