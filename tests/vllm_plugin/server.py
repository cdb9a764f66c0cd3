"""Starts `vllm serve` on the CPU and on localhost, and leaves no process behind."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",  # vLLM prepares a step's inputs in Triton kernels
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
_FLAGS = (
    "--dtype=float32",
    "--skip-tokenizer-init",
    "--max-model-len=128",
    "--max-num-seqs=4",
    f"--kv-cache-memory-bytes={1 << 25}",
    '--kernel-config={"enable_jit_warmup": false}',
    '--compilation-config={"custom_ops": ["none"]}',
)
_START_SECONDS = 900
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Server:
    def __init__(self, log):
        self._log, self.name = log, uuid.uuid4().hex
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    @property
    def log(self):
        return self._log.read_text()

    def complete(self, prompts, count):
        """For each prompt, the greedy tokens and each one's log-probability."""
        body = {"model": self.name, "prompt": prompts, "max_tokens": count, "temperature": 0}
        body |= {"logprobs": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with _open(request, timeout=_START_SECONDS) as response:
            choices = json.load(response)["choices"]
        return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in choices]


@contextmanager
def serve(model, scratch, *flags):
    server = Server(log := scratch / "server.log")
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *_FLAGS, *flags]
    command += ["--host=127.0.0.1", f"--port={server.port}", f"--served-model-name={server.name}"]
    settings = {"F4GEMM_VLLM": "1", "VLLM_PLUGINS": "f4gemm,cpu_ops", "VLLM_CACHE_ROOT": scratch}
    environment = os.environ | ENVIRONMENT | settings | {"PYTHONPATH": _with_cpu_ops(scratch)}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while "Application startup complete" not in server.log:
            assert process.poll() is None, f"vLLM stopped:\n{server.log[-20000:]}"
            assert time.monotonic() < deadline, f"vLLM did not start:\n{server.log[-20000:]}"
            time.sleep(0.5)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # any worker that outlived the server
        process.wait()


def _with_cpu_ops(scratch):
    """A folder in which each of vLLM's processes finds that plugin."""
    (info := scratch / "plugins/cpu_ops-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: cpu_ops\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_ops = cpu_ops:register\n")
    shutil.copy(Path(__file__).with_name("cpu_ops.py"), info.parent)
    return info.parent
