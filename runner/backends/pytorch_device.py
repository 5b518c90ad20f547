"""A GPU as PyTorch's default device, for code that was written on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def make_default(device: torch.device) -> None:
    torch.set_default_device(device)
    _DrawsBesideTheGenerator().__enter__()


def swap_default(device: torch.device | None) -> torch.device | None:
    """None is the CPU. Returns the device that was the default."""
    before = torch.get_default_device()
    torch.set_default_device(device)
    return None if before.type == "cpu" else before


def keeping_the_default(function: Callable[..., tuple]) -> Callable[..., tuple]:
    """It computes on the present default device, even if an environment calls it."""
    device = torch.get_default_device()

    def call(*arguments: Any) -> tuple:
        before = swap_default(device)
        try:
            return function(*arguments)
        finally:
            swap_default(before)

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
