"""vLLM's CPU worker, with the capture that its GPU worker does. attnreg's driver records graphs.

So vLLM's own code dispatches, pads, captures and replays, and a host read in a graph is an error.
"""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.warmup import _warmup_kernels
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

import attnreg
from tests.vllm import interpreter


class InsideOperators(TorchDispatchMode):
    """A device records what vLLM's own operators launch, and does not run their Python again."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "vllm":
            return func._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs or {})
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def capturing(graph, pool=None, stream=None):
    """Stands for `torch.cuda.graph`."""
    driver = attnreg.RecordedDriver()
    driver.begin()
    try:
        with InsideOperators():
            yield
    finally:
        graph.replay = driver.end().replay


interpreter.adapt()
_compiled_operators = torch.library.Library("_C", "FRAGMENT")
_compiled_operators.define("init_cpu_memory_env(int[] nodes) -> ()")
_compiled_operators.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
torch.ops._C.weak_ref_tensor = torch.Tensor.detach
torch.accelerator.empty_host_cache = lambda: None
torch.cuda.CUDAGraph, torch.cuda.graph = SimpleNamespace, capturing
torch.cpu.current_stream = torch.cuda.current_stream


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def _should_warm_up_model(self):
        return False  # Triton's interpreter cannot run the sampler that this would try

    def determine_available_memory(self):
        """As on a GPU: a pass with no cache, and with warm-up, a trial capture on a small one."""
        runner = self.model_runner
        runner._dummy_run(runner.max_num_tokens, skip_attn=True, is_profile=True)
        if self.vllm_config.kernel_config.enable_jit_warmup:
            runner.profile_cudagraph_memory()
        return super().determine_available_memory()

    @torch.inference_mode()
    def compile_or_warm_up_model(self):
        runner = self.model_runner
        if self.vllm_config.kernel_config.enable_jit_warmup:
            # Greedy, and with no grammar, for the interpreter's sake.
            _warmup_kernels(runner, self.execute_model, lambda _: self.sample_tokens(None), True)
        if not self.model_config.enforce_eager:
            runner.capture_model()
        runner._dummy_run(runner.max_num_reqs, skip_eplb=True)  # it may replay a graph
        return CompilationTimes(language_model=0.0, encoder=0.0)
