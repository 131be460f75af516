"""Select the device and the precision. Neither ever changes which models run."""

import logging
import re
import shutil
import warnings
from dataclasses import dataclass
from functools import cache

import psutil
import torch

from stt_lib.errors import SttError, summarize_error

log = logging.getLogger(__name__)

_SERVER_ADVICE = "set device=cpu and run the MLLM on a server that supports the GPU (setting base_url)."


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of activations. In int8, only the large matrix products differ from it."""
        return getattr(torch, self.unquantized.precision)

    @property
    def unquantized(self) -> Hardware:
        """The hardware for a model that does not support int8."""
        return Hardware(self.device, "float32") if self.precision == "int8" else self

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def on_cpu(self) -> bool:
        return self.device_type == "cpu"

    @property
    def fast_bfloat16(self) -> bool:
        return self.precision == "bfloat16" and _has_bfloat16(self.device)

    @property
    def batch_size(self) -> int:
        """MPS shares the machine's memory, and swaps long before it reports running out."""
        return {"cpu": 16, "cuda": 256}.get(self.device_type, 32)

    @property
    def memory(self) -> int:
        """The device's total memory, in bytes."""
        if self.device_type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total

    def describe(self) -> str:
        if self.device_type == "cuda":
            return torch.cuda.get_device_name(self.device)
        if self.on_cpu:
            name, thread_count = torch.cpu.get_capabilities().get("cpu_name", "CPU"), torch.get_num_threads()
            return f"{name}, {thread_count} thread{'s' * (thread_count > 1)}"
        return self.device


def select_hardware(device: str = "auto", precision: str = "auto") -> Hardware:
    """Resolve the settings `device` and `precision`, and check that the device works."""
    if precision == "int8":
        if device not in ("auto", "cpu"):
            raise SttError(f"precision=int8 runs on a CPU, not on device={device}. Leave out one of the two settings.")
        device = "cpu"
    gpu_error = diagnose_gpu(device)
    if gpu_error and device != "auto":
        raise SttError(gpu_error)
    if gpu_error:
        _warn_once(f"{gpu_error} Continuing on the CPU; device=cpu silences this.")
    if device == "auto":
        has_cuda = torch.cuda.is_available() and not gpu_error
        device = "cuda" if has_cuda else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SttError(f"Cannot use device {device!r} ({summarize_error(error)}). Try device=cpu.") from None
    if precision == "fastest":
        int8_is_fastest = device == "cpu" and torch.cpu.get_capabilities().get("avx2") and not _has_bfloat16(device)
        precision = "int8" if int8_is_fastest else "auto"
    if precision == "auto":  # GPUs before Ampere are fast in float16, which also halves the memory
        precision = "bfloat16" if _has_bfloat16(device) else "float16" if device.startswith("cuda") else "float32"
    return Hardware(device, precision)


def diagnose_gpu(device: str) -> str:
    """If `device` asks for an NVIDIA GPU that is present but unusable, return the cause and the remedy, or else ""."""
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", device)):
        return ""
    with warnings.catch_warnings(record=True, action="always") as caught:  # torch only warns, and only once
        is_available, index = torch.cuda.is_available(), int(match[1] or 0)
    if not torch.version.cuda:
        has_gpu = not is_available and shutil.which("nvidia-smi")
        return "This build of torch has no CUDA. To use the GPU, install one from pytorch.org." if has_gpu else ""
    if not is_available and (caught or torch.cuda.device_count()):  # the count comes from the driver, whatever its age
        cause = f" ({summarize_error(Warning(caught[0].message)).partition(' Please')[0]})" if caught else ""
        return (
            f"The GPU cannot be used{cause}. This torch is built for CUDA {torch.version.cuda}, and CUDA 13 needs "
            f"NVIDIA's driver 580 or later. Update the driver, or {_SERVER_ADVICE}"
        )
    if is_available and index < torch.cuda.device_count():
        major, minor = torch.cuda.get_device_capability(index)
        min_capability = min((int(re.sub(r"\D", "", arch)) for arch in torch.cuda.get_arch_list()), default=0)
        if 10 * major + minor < min_capability:
            return (
                f"The GPU has compute capability {major}.{minor}, and this torch needs {min_capability / 10}. "
                f"Use a newer GPU, or {_SERVER_ADVICE}"
            )
    return ""


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _has_bfloat16(device: str) -> bool:
    """Return whether bfloat16 is native on `device`. Emulated, it is slower than float32."""
    if device.startswith("cuda"):
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities()
    return device.startswith("cpu") and bool(features.get("avx512_bf16") or features.get("amx_bf16"))
