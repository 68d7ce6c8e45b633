"""A vLLM platform that runs its GPU model runner on the CPU, from the wheel for CUDA."""

from vllm.platforms import Platform, PlatformEnum


class CpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "tests.vllm.cpu_worker.Worker"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """It checks the choice as CUDA's platform does."""
        backend, options = selected_backend.get_class(), attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=None, **options):
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_static_graph_wrapper_cls(cls):
        return "vllm.compilation.cuda_graph.CUDAGraphWrapper"

    support_static_graph_mode = support_hybrid_kv_cache = classmethod(lambda cls: True)
    opaque_attention_op = classmethod(lambda cls: True)
    uses_standalone_cpu_model_runner = is_pin_memory_available = classmethod(lambda cls: False)
    manual_seed_all = set_device = classmethod(lambda cls, value: None)
    get_current_memory_usage = classmethod(lambda cls, device=None: 0)
    num_compute_units = classmethod(lambda cls, device_id=0: 1)
    get_device_name = classmethod(lambda cls, device_id=0: "cpu")
    graph_pool_handle = classmethod(lambda cls: (0, 0))
