"""Compiles kernels, and keeps their machine code on disk."""

import ctypes
import gc
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import llvmlite
from llvmlite import binding, ir

from runtime_host import spec

from .code import Code
from .isa import Isa
from .values import I64, Value


class Kernel(Protocol):
    """A frozen dataclass. Its fields are constants of the code, and its repr is the code's name."""

    def emit(self, k: Code, arguments: Value, task: Value, scratch: Value, /) -> None:
        """Do one task, given the address of a record of arguments and of this thread's scratch memory."""


@cache
def source_digest() -> str:
    """Of all that decides the machine code: this package, the constants that it takes from the spec, and LLVM."""
    constants = (spec.BLOCK, spec.PAGE_TOKENS, spec.GOLDEN, spec.MIX, spec.NOISE_BITS, spec.MOST_ALTERNATIVES)
    besides = llvmlite.__version__, binding.llvm_version_info, constants
    return spec.source_digest(Path(__file__).parents[1], besides=besides)


@contextmanager
def _uncollected() -> Iterator[None]:
    """A kernel is a great many objects, all in use until it is done. Looking for garbage adds a third to its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Compiler:
    def __init__(self, isa: Isa) -> None:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        self.isa = isa
        self._machine = self._new_machine()
        self._linker: Any = None
        self._addresses: dict[Kernel, int] = {}

    def address(self, kernel: Kernel) -> int:
        """Of the function `void(arguments, task, scratch)`, which lives as long as this compiler."""
        if kernel not in self._addresses:
            self._linker = self._linker or binding.create_mcjit_compiler(
                binding.parse_assembly(""), self._new_machine()
            )
            name = f"{type(kernel).__name__}_{hashlib.sha256(repr((kernel, self.isa)).encode()).hexdigest()[:24]}"
            self._linker.add_object_file(binding.ObjectFileRef.from_data(self._object_code(kernel, name)))
            self._linker.finalize_object()
            self._addresses[kernel] = self._linker.get_function_address(name)
        return self._addresses[kernel]

    def function(self, kernel: Kernel) -> Callable[[int, int, int], None]:
        """To call from Python. Other threads run meanwhile."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self.address(kernel))

    def assembly(self, kernel: Kernel) -> str:
        """For any instruction set, whether or not this processor has it."""
        return str(self._machine.emit_assembly(self._optimised(kernel, "kernel")))

    def _object_code(self, kernel: Kernel, name: str) -> bytes:
        key = f"{source_digest()} {name}"
        if (code := spec.cache_load("kernels", key)) is None:
            code = self._machine.emit_object(self._optimised(kernel, name))
            spec.cache_save("kernels", key, code)
        return bytes(code)

    def _source(self, kernel: Kernel, name: str) -> str:
        module = ir.Module()
        module.triple, module.data_layout = self.isa.triple, str(self._machine.target_data)
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), name)
        function.attributes.add("nounwind")
        code = Code(function, self.isa)
        kernel.emit(code, *code.arguments)
        code.finish()
        return str(module)

    def _optimised(self, kernel: Kernel, name: str) -> Any:
        with _uncollected():
            parsed = binding.parse_assembly(self._source(kernel, name))
        parsed.verify()
        passes = binding.create_new_module_pass_manager()  # The source is vectorised and unrolled already.
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(parsed, binding.create_pass_builder(self._machine, binding.create_pipeline_tuning_options()))
        return parsed

    def _new_machine(self) -> Any:
        features = ",".join(f"+{feature}" for feature in self.isa.features)
        target = binding.Target.from_triple(self.isa.triple)
        return target.create_target_machine(self.isa.cpu, features, opt=3, jit=True)
