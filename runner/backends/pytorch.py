"""PyTorch."""

import contextlib
import functools
import operator
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from runner.backends import nvidia
from runner.backends.base import Access, Backend, GlobalGenerator, Setup, dtype_named, refuse_portable
from runner.system import spared_files

_PARAMETER = " parameter"
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# These two are below `torch.backends`. The precisions exist from version 2.9 on.
_PRECISIONS = tuple(
    f"{kernels}.fp32_precision"
    for kernels in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
)
_SWITCHES = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32", "mkldnn.enabled"),
    *("mkldnn.deterministic", "cuda.matmul.allow_tf32", "cuda.matmul.allow_fp16_accumulation"),
    *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    *(f"cuda.{kind}_sdp_enabled" for kind in ("flash", "mem_efficient", "math", "cudnn")),
    *_PRECISIONS,
)


class PyTorch(Backend):
    name = "pytorch"
    packages = ("torch",)
    environment_variables = (
        *("ATEN_CPU_CAPABILITY", "DNNL_MAX_CPU_ISA", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"),
        *("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    )
    gpu_variables = nvidia.VARIABLES
    output_axis = 0
    _has_gpu = False

    def configure(self, setup: Setup) -> None:
        if setup.device != "cpu":  # Without it, cuBLAS is not deterministic.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # Keras would otherwise take any GPU that it finds.
        os.environ["KERAS_TORCH_DEVICE"] = "cuda" if _finds_gpu(setup) else "cpu"
        torch.set_num_threads(setup.intra_op_threads)
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
        torch.backends.mkldnn.enabled = setup.onednn
        _allow_tf32(setup.tensor_float_32)
        torch.autograd.set_detect_anomaly(setup.debug)
        # `torch.save` writes a file in native code, which steps that do not count would otherwise overwrite.
        writer = torch.serialization._open_zipfile_writer
        torch.serialization._open_zipfile_writer = lambda file: writer(spared_files.path_to_write(file))

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def start(self, setup: Setup) -> str:
        refuse_portable(setup, "PyTorch")
        if _finds_gpu(setup):
            nvidia.require_own_libraries(setup, "PyTorch", str(torch.version.cuda).partition(".")[0])
            _make_default_device(torch.device("cuda", torch.cuda.current_device()))
            self._has_gpu = True
            return f"gpu ({torch.cuda.get_device_name()})"
        remedy = "Check the driver and CUDA_VISIBLE_DEVICES, and install a build of PyTorch with CUDA."
        nvidia.explain_missing_gpu(setup, f"PyTorch {torch.__version__}", lambda: remedy)
        return "cpu"

    def join(self) -> str:
        self._has_gpu = torch.cuda.is_initialized()
        return f"gpu ({torch.cuda.get_device_name()})" if self._has_gpu else "cpu"

    def settings(self) -> dict[str, str]:
        # A script that was ported may still set these itself.
        settings = {"torch_threads": torch.get_num_threads()}
        if self._has_gpu:
            settings |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(), **nvidia.versions()}
        return super().settings() | {name: str(value) for name, value in settings.items()}

    def switches(self) -> dict[str, Any]:
        switches = _read(_SWITCHES) | {
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "deterministic_warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
            "default_dtype": torch.get_default_dtype(),
        }
        return {f"torch_{name}": value for name, value in switches.items()}

    @contextlib.contextmanager
    def as_guest(self, tensor_float_32: bool) -> Iterator[None]:
        theirs, matmul = _read(("cudnn.allow_tf32", *_PRECISIONS)), "highest"
        with contextlib.suppress(RuntimeError):  # As in `_read`.
            matmul = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        _allow_tf32(tensor_float_32)
        if not tensor_float_32:  # Otherwise they would follow the caller's `torch.backends.fp32_precision`.
            _write(dict.fromkeys(theirs.keys() & _PRECISIONS, "ieee"))
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(matmul)
            _write(theirs)

    def global_generators(self) -> dict[str, GlobalGenerator]:
        swap_device = _swap_default_device if self._has_gpu else None
        generators = {"torch": _as_global(torch.default_generator)._replace(is_quick=True, swap_device=swap_device)}
        if self._has_gpu:
            torch.cuda.init()
            generators["torch_cuda"] = _as_global(torch.cuda.default_generators[torch.cuda.current_device()])
        return generators

    def is_tensor_class(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def copy(self, tensor: Any) -> np.ndarray:
        if torch.nn.parameter.is_lazy(tensor):
            raise TypeError("a lazy module has not made it yet, so call that module once in __init__")
        values = tensor.detach().to("cpu", copy=True)
        if values.dtype == torch.bfloat16:
            return values.view(torch.int16).numpy().view(dtype_named("bfloat16"))
        return values.numpy()

    def form_of(self, tensor: Any) -> str:
        """It names the device unless that is the default one: the agent's, or for an environment the CPU."""
        if tensor.is_cpu:
            is_named = self._has_gpu
        else:
            is_named = (
                torch.get_default_device().type == "cpu" and threading.current_thread() is threading.main_thread()
            )
        return f"{self.name} {tensor.device.type}" if is_named else self.name

    def restore(self, array: np.ndarray, form: str, like: Any) -> torch.Tensor:
        tensor = _from_array(array)
        if not isinstance(like, torch.Tensor):
            device = form.partition(" ")[2] or torch.get_default_device()
            return tensor if device == "cuda" and not torch.cuda.is_available() else tensor.to(device)
        if like.requires_grad and like.is_leaf and (like.shape, like.dtype) == (tensor.shape, tensor.dtype):
            # An optimizer holds this very tensor, and would not train a new one.
            self.assign(like, array)
            return like
        return tensor.to(like.device)

    def assign(self, variable: Any, array: np.ndarray) -> None:
        with torch.no_grad():
            variable.copy_(_from_array(array))

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def memory_of(self, tensor: Any) -> Hashable:
        """A `state_dict` holds other tensors than its module does, in the same memory."""
        if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
            return id(tensor)
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    def has_graph(self, tensor: Any) -> bool:
        return not tensor.is_leaf

    def on_gradient(self, tensor: Any, call: Callable[[], object]) -> None:
        def hook(_: torch.Tensor) -> None:
            call()

        if not tensor.requires_grad:
            with torch.enable_grad():
                tensor.mul_(torch.ones((), device=tensor.device, requires_grad=True))
        tensor.register_hook(hook)

    def own_form_of(self, tensor: Any) -> str:
        return self.form_of(tensor) + _PARAMETER * isinstance(tensor, torch.nn.Parameter)

    def make(self, array: np.ndarray, form: str) -> torch.Tensor:
        tensor = self.restore(array, form.removesuffix(_PARAMETER), None)
        return torch.nn.Parameter(tensor, requires_grad=False) if form.endswith(_PARAMETER) else tensor

    def access_to(self, cls: type) -> Access | None:
        if issubclass(cls, torch.Generator):
            return Access(
                lambda generator: (str(generator.device), generator.get_state().numpy()),
                lambda generator, state: generator.set_state(torch.from_numpy(state[1])),
                lambda cls, state: cls(state[0]),
                is_random=True,
            )
        if cls in (torch.Size, torch.device):  # They never change.
            return Access(list if cls is torch.Size else str, lambda *_: None, lambda cls, state: cls(state))
        return None

    def is_machinery(self, cls: type) -> bool:
        return cls.__module__.startswith(("torch._", "torch.fx")) and not issubclass(cls, torch.nn.Module)

    def looks_inside(self, cls: type) -> bool:
        return issubclass(cls, torch.jit.ScriptModule)

    def contents_of(self, value: Any) -> tuple[dict[str, Any], list[Any] | None]:
        if isinstance(value, torch.jit.ScriptModule):
            return _scripted_attributes(value), None
        if not (value.is_leaf and (value.requires_grad or isinstance(value, torch.nn.Parameter))):
            return {}, None
        hooks = {name: getattr(value, name) for name in _HOOKS if getattr(value, name, None) is not None}
        return {"requires_grad": value.requires_grad, "grad": value.grad, **hooks}, None

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        try:
            _set_below(owner, name, value)
        except RuntimeError as error:  # As for the gradient of a weight that a lazy module has not made yet.
            raise ValueError(str(error)) from None

    def compile(self, policy: Callable[..., Any]) -> Callable[..., tuple]:
        return _keeping_the_default_device(torch.no_grad()(super().compile(policy)))

    def to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return _from_array(array).to(torch.get_default_device())

    def to_tensor_beside(self, other: Any, array: np.ndarray) -> torch.Tensor:
        return _from_array(array).to(other.device)

    def to_seed(self, seed: np.ndarray) -> torch.Generator:
        return torch.Generator(torch.get_default_device()).manual_seed(int(seed[0]) << 31 | int(seed[1]))

    def to_array(self, value: Any) -> np.ndarray:
        array = self.copy(value) if self.is_tensor(value) else np.array(value)
        return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _finds_gpu(setup: Setup) -> bool:
    return setup.device != "cpu" and torch.cuda.is_available()


def _allow_tf32(is_allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_allowed


def _read(switches: Iterable[str]) -> dict[str, Any]:
    """Without those that this version lacks, and the older ones for TF32, which raise once the newer are set."""
    values = {}
    for name in switches:
        with contextlib.suppress(AttributeError, RuntimeError):
            value = operator.attrgetter(name)(torch.backends)
            values[name] = value() if callable(value) else value
    return values


def _write(switches: Mapping[str, Any]) -> None:
    for name, value in switches.items():
        _set_below(torch.backends, name, value)


def _set_below(owner: Any, dotted_name: str, value: Any) -> None:
    *parents, name = dotted_name.split(".")
    setattr(functools.reduce(getattr, parents, owner), name, value)


def _scripted_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """By dotted name, those of all its layers. Native code holds them, and `state_dict` shows only some."""
    attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]
    return {name: each for name, each in attributes if not isinstance(each, torch._C.ScriptObject)}


def _from_array(array: np.ndarray) -> torch.Tensor:
    """A copy on the CPU."""
    if array.dtype.name == "bfloat16":
        return _from_array(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))


def _as_global(generator: torch.Generator) -> GlobalGenerator:
    return GlobalGenerator(
        generator.manual_seed,
        lambda: generator.get_state().numpy(),
        lambda state: generator.set_state(torch.from_numpy(np.array(state))),
    )


def _make_default_device(device: torch.device) -> None:
    """So that code that was written on a CPU runs on a GPU."""
    torch.set_default_device(device)
    _DrawsBesideTheGenerator().__enter__()


def _swap_default_device(device: torch.device | None) -> torch.device | None:
    """None is the CPU. Returns the device that was the default."""
    before = torch.get_default_device()
    torch.set_default_device(device)
    return None if before.type == "cpu" else before


def _keeping_the_default_device(function: Callable[..., tuple]) -> Callable[..., tuple]:
    """It computes on the present default device, even if an environment calls it."""
    device = torch.get_default_device()

    def call(*arguments: Any) -> tuple:
        before = _swap_default_device(device)
        try:
            return function(*arguments)
        finally:
            _swap_default_device(before)

    return function if device.type == "cpu" else call


class _DrawsBesideTheGenerator(TorchFunctionMode):
    """A generator draws only on its own device, and `torch.Generator()` is the CPU's whatever the default.

    So a call that is given one, as by a DataLoader that shuffles, runs on the CPU, and its result is moved.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        generator = keywords.get("generator")
        if generator is None or generator.device.type != "cpu":
            return function(*arguments, **keywords)
        given = [each for each in (keywords.get("out"), *arguments, *keywords.values()) if torch.is_tensor(each)]
        device = torch.device(keywords.get("device") or (given[0].device if given else torch.get_default_device()))
        if device.type == "cpu":
            return function(*arguments, **keywords)
        copies = {id(each): each.cpu() for each in given}
        on_cpu = {name: copies.get(id(each), each) for name, each in keywords.items()}
        if not given or "device" in keywords:
            on_cpu["device"] = "cpu"
        result = function(*(copies.get(id(each), each) for each in arguments), **on_cpu)
        if given and result is copies[id(given[0])]:  # It draws in place.
            with torch.no_grad():
                return given[0].copy_(result)
        return result.detach().to(device).requires_grad_() if keywords.get("requires_grad") else result.to(device)
