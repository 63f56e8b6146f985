"""A real SGLang server on loopback, from the environment that scripts/vllm-env.sh makes."""

import json
import os
import secrets
import urllib.error
import urllib.request

from vllm_server import ENVIRONMENT, Answer, DidNotStart, Process, free_port

PAGE = 16
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def linker(load=None, **options):
    """`load` holds SGLang's own settings for loads."""
    config = {
        "linker": "TokenferryLinker",
        "linker_module_path": "tokenferry.integrations.sglang",
        "linker_extra_config": options,
    }
    return [
        "--enable-unified-cache-external-linker",
        "--unified-cache-external-linker-backend=dynamic",
        f"--unified-cache-external-linker-config={json.dumps(config | (load or {}), default=str)}",
    ]


_PLUGIN = """
def mla():
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)


def windows():
    from sglang.srt.layers.attention import torch_native_backend as native

    def translating(attend):
        def run(self, query, output, keys, values, slots, *rest, **named):
            if named["sliding_window_size"] is not None:
                own = self.runner_ids.ids_in(native.IdSpaceKind.SLIDING_WINDOW, slots.flatten())
                slots = own.view(slots.shape)
            return attend(self, query, output, keys, values, slots, *rest, **named)

        return run

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        backend = native.TorchNativeAttnBackend
        setattr(backend, name, translating(getattr(backend, name)))


def lora():
    import torch

    def unpinned(make):
        return lambda *arguments, pin_memory=None, **named: make(*arguments, **named)

    for name in ("tensor", "zeros", "empty", "ones"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor
"""


def able_to_run(feature, folder):
    """Variables under which SGLang runs "mla", "windows" or "lora" on a CPU, by a plug-in that
    this writes into `folder`. Without it SGLang chooses an attention path that its CPU back end
    lacks, reads windowed layers at the slots of the full ones, or pins memory."""
    (folder / "on_cpu.py").write_text(_PLUGIN)
    (info := folder / "on_cpu-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: on_cpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\non_cpu = on_cpu:{feature}\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


class Server(Process):
    """Entering it waits until it serves."""

    def __init__(self, model, log, *arguments, environment=None):
        if not (ENVIRONMENT / "bin/python").exists():
            raise DidNotStart(f"{ENVIRONMENT} has no SGLang; scripts/vllm-env.sh installs one")
        port, self._admin_key = free_port(), secrets.token_hex()
        command = [ENVIRONMENT / "bin/python", "-m", "sglang.launch_server", "--device=cpu"]
        command += [f"--model-path={model}", "--host=127.0.0.1", f"--port={port}"]
        command += ["--attention-backend=torch_native", f"--page-size={PAGE}"]
        command += ["--disable-overlap-schedule", "--skip-server-warmup", "--sleep-on-idle"]
        command += ["--max-running-requests=16", f"--admin-api-key={self._admin_key}", *arguments]
        variables = {
            "PATH": f"{ENVIRONMENT / 'bin'}:{os.environ['PATH']}",  # It builds a hash with ninja.
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }
        super().__init__(command, log, variables | (environment or {}), port)

    def __enter__(self):
        self.wait_for("/model_info")
        return self

    def __exit__(self, *exception):
        self.stop()

    def call(self, path, method="POST", body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._admin_key}"}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with _LOOPBACK.open(request, timeout=300) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            error.add_note(error.read().decode())
            raise

    def relink(self):
        """Has SGLang close its linker and make a new one."""
        self.forget()
        for method in ("DELETE", "PUT"):
            self.call("/unified-cache/external-linker", method)

    def forget(self):
        """Empties SGLang's own cache, once no save holds its pages."""
        self.call("/flush_cache?timeout=60")

    def complete(self, prompt, count=8, **body):
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        body |= {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        facts = json.loads(self.call("/generate", body=body))["meta_info"]
        logprobs, tokens, _ = zip(*facts["output_token_logprobs"], strict=True)
        return Answer(list(tokens), list(logprobs), facts["cached_tokens"])
