"""A stand-in for a GPU: Triton's interpreter on the processor, made stricter and taught bfloat16.

It checks the kernels' logic and addresses. It says nothing of the compiler, of races, or of a tensor core's rounding.
"""

import os
from dataclasses import replace
from operator import index

import numpy as np
import torch
import triton.language as tl
from ml_dtypes import bfloat16
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from runtime_host.spec import Options
from runtime_host_cuda.device import CudaDevice
from runtime_host_cuda.gpu import Gpu

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def cuda_device(options=None):
    """On the first GPU if there is one, and otherwise interpreted."""
    return CudaDevice(Interpreted() if INTERPRETING else Gpu(0), options or Options())


class Interpreted(Gpu):
    """New memory is full of NaN. A captured graph replays the very arguments that it recorded, as CUDA's does."""

    device, architecture = torch.device("cpu"), "interpreted"
    memory, processors, shared_bytes = 2 << 30, 8, 227 << 10

    def __init__(self):
        self.launches = self.replays = self.held = 0
        self._recording = None

    def empty(self, count, dtype):
        if self.held + count * dtype.itemsize > self.memory:
            raise torch.OutOfMemoryError
        self.held += count * dtype.itemsize
        return torch.full((count,), torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max, dtype=dtype)

    def usage(self):
        return self.memory - self.held, self.held

    def send(self, values, to):
        assert self._recording is None, "a copy inside a capture"
        to.numpy()[...] = values

    def fetch(self, tensors):
        assert self._recording is None, "a copy inside a capture"
        copies = [tensor.numpy().copy() for tensor in tensors]
        return lambda: copies

    def launch(self, kernel, grid, arguments, settings):
        if self._recording is not None:
            return self._recording.append((kernel, grid, arguments, settings))
        self.launches += 1
        storages = [x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor)]
        _spans[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        _patched.clear()
        with np.errstate(all="ignore"):
            super().launch(kernel, grid, arguments, settings)

    def prepare(self, launches):
        """There is nothing to compile."""

    def capture(self, launches):
        self._recording = recorded = []
        launches()
        self._recording = None

        def replay():
            self.replays += 1
            for launch in recorded:
                self.launch(*launch)

        return replay


_spans, _patched = [], set()


def _checked(pointers, mask):
    """The mask, once every address that it lets through is known to lie within one of the launch's arguments."""
    mask = TensorHandle(mask.data.astype(bool), tl.int1)
    addresses = pointers.data[mask.data]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        assert any(start <= low and high < end for start, end in _spans), "an access is out of bounds"
    return mask


def _numbers(handle):
    return handle.data.view(bfloat16) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _cast(self, source, to, rounding=None):
    if to.scalar == tl.bfloat16:
        return TensorHandle(_numbers(source).astype(bfloat16).view(np.uint16), tl.bfloat16)
    return TensorHandle(_numbers(source).astype(interpreter._get_np_dtype(to)), to.scalar)


def _dot(self, a, b, total, *precision):
    """In float64, so that the order in which BLAS adds, which follows the shape, does not show."""
    product = _numbers(a).astype(np.float64) @ _numbers(b).astype(np.float64)
    return TensorHandle((product + total.data).astype(np.float32), tl.float32)


def _load(self, pointers, mask, *rest, load=InterpreterBuilder.create_masked_load, **named):
    return load(self, pointers, _checked(pointers, mask), *rest, **named)


def _store(self, pointers, values, mask, *rest, store=InterpreterBuilder.create_masked_store):
    return store(self, pointers, values, _checked(pointers, mask), *rest)


def _call(self, *arguments, **named):
    """The interpreter patches the language at every call of a function. Once for each module in a launch will do."""
    if self.fn.__module__ not in _patched:
        _patched.add(self.fn.__module__)
        interpreter._patch_lang(self.fn)
    return self.rewrite()(*arguments, **named)


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6 makes a loop's bound of an array with one element, which NumPy 2.4 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._patch_lang_tensor = _patch_tensor
InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _cast
InterpreterBuilder.create_dot, InterpretedFunction.__call__ = _dot, _call
InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = _load, _store


def _remembered(function, key):
    known = {}

    def look_up(*arguments):
        if (name := key(*arguments)) not in known:
            known[name] = function(*arguments)
        return known[name]

    return look_up


def _fields(kind, key):
    """What `__init__` gives an object of this kind."""
    init = kind.__init__
    return _remembered(lambda *arguments: init(made := object.__new__(kind), *arguments) or vars(made), key)


def _hurry():
    """Most of the interpreter's time goes on working out the same few types, and on assertions that it then drops."""
    builder, broadcast = interpreter.interpreter_builder, TritonSemantic.broadcast_impl_value
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.name)
    block = _fields(tl.block_type, lambda element, shape: (element.name, *map(index, shape)))
    tensor = _fields(tl.tensor, lambda handle, kind: kind.name)
    tl.block_type.__init__ = lambda self, element, shape: vars(self).update(block(element, shape))
    tl.tensor.__init__ = lambda self, handle, kind: vars(self).update(tensor(None, kind), handle=handle)
    tl.block_type.to_ir = _remembered(tl.block_type.to_ir, lambda kind, builder: kind.name)
    tl.block_type.with_element_ty = _remembered(tl.block_type.with_element_ty, lambda kind, to: (kind.name, to.name))
    TritonSemantic.broadcast_impl_value = lambda self, a, b: (a, b) if _alike(a, b) else broadcast(self, a, b)


def _alike(a, b):
    return a.type.is_block() == b.type.is_block() and a.handle.data.shape == b.handle.data.shape


if INTERPRETING:
    _hurry()
