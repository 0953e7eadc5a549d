"""Every call that needs a real GPU. All work goes on one stream, so its order is the order of the calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from runtime_host.spec import cache_folder

Grid = tuple[int, ...]


class Gpu:
    def __init__(self, number: int) -> None:
        self.device = torch.device("cuda", number)
        torch.cuda.set_device(self.device)
        triton.knobs.cache.dir = str(cache_folder() / "triton")
        facts: Any = torch.cuda.get_device_properties(self.device)
        self.architecture = f"sm_{facts.major}{facts.minor}"
        self.memory: int = facts.total_memory
        self.processors: int = facts.multi_processor_count
        self.shared_bytes: int = facts.shared_memory_per_block_optin

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def usage(self) -> tuple[int, int]:
        """The bytes that are free, and those that this process holds, once torch has given back its spare ones."""
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0], torch.cuda.memory_reserved(self.device)

    def send(self, values: NDArray[Any], to: Tensor) -> None:
        """Queue a copy, through pinned memory that torch does not use again until the copy is done."""
        staged = torch.empty(to.shape, dtype=to.dtype, pin_memory=True)
        staged.numpy()[...] = values
        to.copy_(staged, non_blocking=True)

    def fetch(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Queue copies to pinned memory. The function waits for them, and for nothing that was queued later."""
        staged = [torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x, non_blocking=True) for x in tensors]
        done = torch.cuda.current_stream(self.device).record_event()

        def wait() -> list[NDArray[Any]]:
            done.synchronize()
            return [x.numpy() for x in staged]

        return wait

    def launch(self, kernel: Any, grid: Grid, arguments: Sequence[object], settings: Mapping[str, object]) -> None:
        # Left to itself, the compiler may fuse a product with a sum for one row of a tile and not for another.
        kernel[grid](*arguments, **settings, enable_fp_fusion=False)

    def prepare(self, launches: Callable[[], None]) -> None:
        """Compile and load kernels now, by launching them on an empty batch."""
        launches()

    def capture(self, launches: Callable[[], None]) -> Callable[[], None]:
        """Record launches as a CUDA graph, without running them. Their kernels must have been loaded."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            launches()
        return graph.replay
