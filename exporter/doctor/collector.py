"""The metrics of the host, its software and its models."""

from collections.abc import Callable

from exporter.core.family import Family, FamilyCollector, Values, per_gpu, per_node
from exporter.core.report import Report
from exporter.doctor.checks.models import Fit, fits
from exporter.doctor.node_report import cuda_device
from exporter.doctor.readings import CudaDevice, Environments, Host, Hub, Model, Models, ModelStore
from exporter.gpus.chips import native_features


def of_host(name: str, help: str, read: Callable[[Host], Values], by: tuple[str, ...] = ()) -> Family:
    return per_node(name, help, lambda report: read(host) if (host := report.snapshot.find(Host)) else None, by)


def of_cuda(name: str, help: str, read: Callable[[CudaDevice], int]) -> Family:
    def values(report: Report) -> Values:
        devices = {gpu.address: cuda_device(gpu, report.snapshot) for gpu in report.snapshot.gpus}
        return {address: read(device) for address, device in devices.items() if device}

    return per_node(name, f"{help} From the last cuInit, every doctor.cuda_init_interval.", values, ("gpu",))


def _models(report: Report) -> list[Model]:
    return [model for model in report.snapshot.find(Models) or () if not model.failure]


def per_model(name: str, help: str, read: Callable[[Model], float | None]) -> Family:
    return per_node(name, help, lambda report: {model.name: read(model) for model in _models(report)}, ("model",))


def per_fit(name: str, help: str, read: Callable[[Fit], float | None]) -> Family:
    def values(report: Report) -> Values:
        return {(it.name, fit.gpu_model): read(fit) for it in _models(report) for fit in fits(it, report.snapshot)}

    return per_node(name, help, values, ("model", "gpu_model"))


class ReadinessCollector(FamilyCollector):
    """The host and its software, as [`doctor`](../guides/doctor.md) reports them."""

    title = "The node"
    families = (
        of_host(
            "node_info",
            "The operating system and the CPU. In a container, the operating system is the image's.",
            lambda host: {(host.os, host.kernel, host.machine, host.cpu_model): 1},
            by=("os", "kernel", "machine", "cpu_model"),
        ),
        of_host("node_cpu_cores", "Physical CPU cores.", lambda host: host.physical_cores),
        of_host("node_cpu_threads", "Logical CPUs.", lambda host: host.logical_cores),
        of_host(
            "node_cpu_extension",
            "1 if the CPU has this instruction set extension.",
            lambda host: host.cpu_extensions,
            by=("extension",),
        ),
        of_host("node_memory_total_bytes", "The host's memory.", lambda host: host.memory_bytes),
        per_node(
            "node_memory_available_bytes",
            "The host's memory that programs could still get without swapping (MemAvailable), as of this reading.",
            lambda report: report.snapshot.available_memory_bytes,
        ),
        per_gpu(
            "gpu_feature_native",
            "1 if the GPU supports this feature: bf16, fp8, nvfp4, mxfp4, or flash_attention_2, _3 or _4. A chip or "
            "feature that is not known has no series.",
            lambda gpu: native_features(gpu.identity),
            by=("feature",),
        ),
        of_cuda(
            "gpu_multiprocessors", "The number of streaming multiprocessors.", lambda device: device.multiprocessors
        ),
        of_cuda(
            "gpu_max_threads_per_block",
            "The most threads that a block can have.",
            lambda device: device.threads_per_block,
        ),
        of_cuda(
            "gpu_shared_memory_per_block_bytes",
            "Shared memory for a block, without opting in to more.",
            lambda device: device.shared_memory_per_block_bytes,
        ),
        per_node(
            "hf_cache_free_bytes",
            "Free space on the volume that holds doctor.hf_cache, as of the last doctor.interval.",
            lambda report: store.free_bytes if (store := report.snapshot.find(ModelStore)) else None,
        ),
        per_node(
            "hf_latency_seconds",
            "How long the last request to the Hugging Face Hub took, connecting included.",
            lambda report: hub.latency_seconds if (hub := report.snapshot.find(Hub)) else None,
        ),
        per_node(
            "python_environment_info",
            "The build of torch in an environment of doctor.python.",
            lambda report: {
                (environment.path, torch.version, torch.cuda_version, torch.hip_version): 1
                for environment in report.snapshot.find(Environments) or ()
                if (torch := environment.torch)
            },
            by=("environment", "torch_version", "cuda_version", "hip_version"),
        ),
    )


class ModelCollector(FamilyCollector):
    """The models in `models.paths`, at their last check. A value that cannot be worked out has no series."""

    title = "Models"
    families = (
        per_node(
            "model_info",
            "What a model's config and the headers of its weights say about it.",
            lambda report: {
                (it.name, it.architecture, it.task, it.feed_forward, it.attention, "+".join(it.formats)): 1
                for it in _models(report)
            },
            by=("model", "architecture", "task", "feed_forward", "attention", "format"),
        ),
        per_model(
            "model_complete",
            "1 if every safetensors file of the model is present and complete.",
            lambda model: model.complete,
        ),
        per_model("model_weight_bytes", "The size of a complete model's tensors.", lambda model: model.weight_bytes),
        per_model(
            "model_kv_bytes_per_token",
            "How much a 16-bit KV cache grows with each token. Layers with a fixed window or state are not counted.",
            lambda model: model.kv_bytes_per_token,
        ),
        per_fit(
            "model_format_native",
            "1 if this kind of GPU supports the weights' number format in hardware.",
            lambda fit: fit.native,
        ),
        per_fit(
            "model_min_gpus",
            "The fewest GPUs of this kind whose memory, less what the driver reserves, holds the weights alone. "
            "Memory that is shared with the host counts as far as it is available.",
            lambda fit: fit.gpus_needed,
        ),
    )
