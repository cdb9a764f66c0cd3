"""What a server relies on: warmup, graphs, streams, threads, no waiting, and batch invariance.

Each body runs on a Hopper GPU, and on the CPU through hip-python and the test runtime.
"""

import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import f4gemm
from f4gemm import ArgumentError, Linear, aiter
from f4gemm.gpus import GPUS
from f4gemm.launcher.backends import use_driver
from support.experts import Layer, random_routing
from support.serving import assert_rounded, expected, float_linear, randn

N, K = 96, 640


class Cuda:
    device = "cuda"

    def __init__(self, driver):
        self._driver = driver

    def loaded(self):
        return len(self._driver._functions)

    def capture(self, function):
        """A function that replays the work, and the result that it writes to."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function()
        return graph.replay, result

    @contextmanager
    def own_stream(self, number):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()


class Hip:
    device = "cpu"

    def __init__(self, runtime):
        self.runtime, self.own_stream = runtime, runtime.stream
        # Like a graph's pool, this keeps what was allocated during a capture.
        self._pool = []
        self.driver = runtime.driver()
        allocate = self.driver.torch_device.empty

        def pooled(*description):
            self._pool.append(tensor := allocate(*description))
            return tensor

        self.driver.torch_device = self.driver.torch_device._replace(empty=pooled)

    def loaded(self):
        return len(self.runtime.loads)

    def capture(self, function):
        with self.runtime.capture() as launches:
            result = function()
        return lambda: [self.runtime.execute(launch) for launch in launches], result


@pytest.fixture(params=["hip", pytest.param("cuda", marks=pytest.mark.hopper)])
def gpu(request):
    """A driver that has loaded nothing yet."""
    if request.param == "hip":
        gpu = Hip(request.getfixturevalue("hip"))
        driver = gpu.driver
    else:
        from f4gemm.launcher.drivers.cuda import CudaDriver

        torch.zeros(1, device="cuda")
        driver = CudaDriver(0)
        gpu = Cuda(driver)
    with use_driver(driver):
        yield gpu


def two_layers(device, precision="w4a4"):
    """Two shapes back to back, so that the second reads what the first has just written."""
    floats = float_linear(K, K, device=device), float_linear(N, K, device=device, seed=2)
    return nn.Sequential(*(Linear.from_float(f, precision=precision) for f in floats)), floats


def test_after_warmup_no_call_loads_anything(gpu, precision):
    model, _ = two_layers(gpu.device, precision)
    sizes = 1, 7, 33, 130
    count = f4gemm.warmup(model, sizes)
    loaded = gpu.loaded()
    assert count == loaded > 0
    for m in sizes:
        model(randn(m, K, device=gpu.device))
    assert gpu.loaded() == loaded


def test_warmup_for_a_precision_that_is_set_later(gpu, precision):
    layer = Linear(K, N, device=gpu.device, dtype=torch.bfloat16)
    f4gemm.warmup(layer, 7, precision=precision)
    loaded, layer.precision = gpu.loaded(), precision
    layer(randn(7, K, device=gpu.device))
    assert gpu.loaded() == loaded


def test_graphs_of_several_shapes_replay_on_new_input(gpu, precision):
    model, floats = two_layers(gpu.device, precision)
    inputs = [randn(m, K, device=gpu.device) for m in (1, 7, 33)]
    f4gemm.warmup(model, [len(x) for x in inputs])

    def step(x):
        hidden = model[0](x)
        return hidden, model[1](hidden)

    # No eager call comes first: warmup has to be enough.
    graphs = [gpu.capture(lambda x=x: step(x)) for x in inputs]
    for seed in (1, 2):
        for x, (replay, (hidden, result)) in zip(inputs, graphs, strict=True):
            x.copy_(randn(*x.shape, seed=seed))
            replay()
            for source, layer, output in zip((x, hidden), floats, (hidden, result), strict=True):
                exact = expected(source, layer.weight, layer.bias, precision=precision)
                assert_rounded(output, exact)
    assert torch.equal(result, model(x))


def test_after_warmup_one_graph_of_experts_serves_any_routing(gpu, precision, request):
    name = request.node.callspec.params["gpu"]
    if not any("experts" in f.ops for g in GPUS.values() if g.backend == name for f in g.families):
        pytest.skip("no kernels for experts")
    layer = Layer.random(4, 64, 32, bias=True, precision=precision)
    module = layer.module(gpu.device)
    assert f4gemm.warmup(module, [2, 40], top_k=2) == (loaded := gpu.loaded()) > 0
    for tokens in (2, 40):
        held = [t.to(gpu.device) for t in (layer.tokens(tokens), *random_routing(tokens, 4, 2))]
        replay, result = gpu.capture(lambda held=held: module(*held))
        ids, weights = random_routing(tokens, 4, 2, seed=1)
        for routed in (ids, torch.full_like(ids, 3)):
            given = layer.tokens(tokens, seed=1), routed, weights
            for tensor, values in zip(held, given, strict=True):
                tensor.copy_(values)
            replay()
            layer.check(result, *given)
    assert gpu.loaded() == loaded


def test_a_graph_sees_weights_loaded_after_its_capture(gpu):
    layer, x = Linear.from_float(float_linear(N, K, device=gpu.device)), randn(7, K).to(gpu.device)
    f4gemm.warmup(layer, 7)
    replay, result = gpu.capture(lambda: layer(x))
    newer = float_linear(N, K, seed=5)
    layer.load_state_dict(Linear.from_float(newer).state_dict())
    replay()
    assert_rounded(result, expected(x, newer.weight, newer.bias))


def test_linear_replays_in_a_graph(gpu, precision):
    weight, x = randn(N, K, seed=1), randn(7, K, device=gpu.device)
    w = f4gemm.pack(weight).to(gpu.device)
    f4gemm.linear(x, w, precision=precision)
    replay, result = gpu.capture(lambda: f4gemm.linear(x, w, precision=precision))
    x.copy_(randn(7, K, seed=2))
    replay()
    assert_rounded(result, expected(x, weight, precision=precision))


def test_threads_on_their_own_streams_do_not_disturb_each_other(gpu):
    model, _ = two_layers(gpu.device)
    threads, rounds = (8, 200) if gpu.device == "cuda" else (3, 1)
    # Threads share shapes, and so would share argument bytes if anything did.
    inputs = [randn((7, 33)[i % 2], K, seed=i, device=gpu.device) for i in range(threads)]
    alone = [model(x) for x in inputs]
    start = threading.Barrier(threads, timeout=30)

    def work(index):
        with gpu.own_stream(index + 1):
            start.wait()
            return [model(inputs[index]) for _ in range(rounds)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(threads) as pool:
            runs = [pool.submit(contextvars.copy_context().run, work, i) for i in range(threads)]
            results = [run.result() for run in runs]
    finally:
        sys.setswitchinterval(interval)
    for together, wanted in zip(results, alone, strict=True):
        assert (torch.stack(together) == wanted).all()


def test_launches_go_to_the_current_stream(hip):
    model, _ = two_layers("cpu")
    for number in (3, 0, 4):
        with hip.stream(number), hip.capture() as launches:
            model(randn(33, K))
        assert {launch.stream for launch in launches} == {number}


def every_kind_of_call(device):
    """A function of x that goes through the layers, a copy of strided input, and aiter's names."""
    model, _ = two_layers(device)
    weight, scale = model[1].shuffled_weight, model[1].shuffled_scale

    def calls(x):
        values, scales = aiter.per_1x32_f4_quant_hip(x, shuffle=True)
        strided = x.T.contiguous().T
        return model(x), model(strided), aiter.gemm_a4w4(values, weight, scales, scale)

    return calls


def test_no_call_reads_a_tensor_on_the_host(hip):
    waiting = {"item", "tolist", "numpy", "cpu", "to", "nonzero", "equal", "__bool__", "__int__"}

    class NoReading(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            assert function.__name__ not in waiting
            return function(*arguments, **(keywords or {}))

    calls, x = every_kind_of_call("cpu"), randn(33, K)
    with NoReading(), hip.capture():
        calls(x)
        with pytest.raises(AssertionError, match="item"):
            x[0, 0].item()


@pytest.mark.hopper
def test_calls_queue_behind_a_busy_stream_without_waiting_for_it():
    calls = every_kind_of_call("cuda")
    source, stream = randn(33, K, device="cuda"), torch.cuda.Stream()
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        wanted = calls(source)
        calls(x)  # the allocator and the kernels are now warm for this stream
        stream.synchronize()
        torch.cuda._sleep(2_000_000_000)  # about a second
        asleep = torch.cuda.Event()
        asleep.record()
        x.copy_(source)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = calls(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not asleep.query(), "a call waited for the GPU"
    stream.synchronize()
    # A launch on any other stream would have run before the copy, and read zeros.
    assert all(map(torch.equal, results, wanted))


def test_a_batch_invariant_layer_gives_a_row_the_same_bits_at_any_m(backend, precision):
    # Scales far apart and a float32 result, so that the order of the sum shows.
    n, k = 48, 2048
    spread = torch.exp2(randn(1, k // 32, seed=3, dtype=torch.float32).mul(4).round())
    linear = float_linear(n, k, dtype=torch.float32)
    x = randn(300 if backend.device == "cuda" else 70, k, dtype=torch.float32)
    x = (x * spread.repeat_interleave(32, dim=1)).to(backend.device)
    layer = Linear.from_float(linear, precision=precision, batch_invariant=True).to(backend.device)
    whole = layer(x)
    assert_rounded(whole, expected(x, linear.weight, linear.bias, precision=precision))
    for rows in (slice(0, 1), slice(69, 70), slice(3, 19), slice(20, 53)):
        assert torch.equal(layer(x[rows]), whole[rows])


def test_warmup_covers_a_range_of_sizes(hip):
    layer = Linear(4096, 6144, bias=False)
    f4gemm.warmup(layer, range(1, 70))
    loaded = len(hip.loads)
    with hip.capture():
        for m in range(1, 70):
            layer(torch.empty(m, 4096, dtype=torch.bfloat16))
    assert len(hip.loads) == loaded


def test_warmup_follows_the_models_dtype(hip):
    model = nn.Sequential(nn.LayerNorm(K, dtype=torch.float16), Linear(K, N, bias=False))
    f4gemm.warmup(model, 4)
    loaded = list(hip.loads)
    with hip.capture():
        model[1](randn(4, K, dtype=torch.float16))
    assert hip.loads == loaded


def test_warmup_has_nothing_to_do_on_the_reference_backend():
    assert f4gemm.warmup(Linear(64, 16)) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("model",), "model is a str"),
        ((nn.Linear(32, 32),), "call quantize_model first"),
        ((Linear(32, 32, device="meta"),), "meta device"),
        ((Linear(32, 32), [4, -1]), "batch_sizes is -1"),
        ((Linear(32, 32), 2.5), "batch_sizes is 2.5"),
    ],
)
def test_warmup_names_bad_input(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        f4gemm.warmup(*arguments)


def test_warmup_lists_the_precisions():
    with pytest.raises(ArgumentError, match="'w8a8'; pass one of 'w4a4', 'w4a8', 'w4a16'"):
        f4gemm.warmup(Linear(32, 32), precision="w8a8")
