"""Spare Triton's interpreter the chores that take most of its time and change no result."""

import ctypes
import dataclasses
import operator
import os

import numpy as np


def speed_up():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    _remember_dtypes(interpreter)
    _remember_shapes(interpreter.tl)
    _remember_block_types(interpreter.tl)
    _patch_the_language_once(interpreter)
    _load_blocks_as_slices(interpreter)
    # It redoes each integer operation in 64 bits, for an assert that is switched off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _remember_dtypes(interpreter):
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        if dtype.scalar.name not in known:
            known[dtype.scalar.name] = look_up(dtype)
        return known[dtype.scalar.name]

    interpreter._get_np_dtype = numpy_dtype


def _remember_shapes(tl):
    """Each intermediate value would wrap its shape in new objects."""
    construct, known = tl.tensor.__init__, {}

    def init(tensor, handle, type):
        if type.name not in known:
            construct(tensor, handle, type)
            known[type.name] = dict(vars(tensor))
        vars(tensor).update(known[type.name], handle=handle, type=type)

    tl.tensor.__init__ = init


def _remember_block_types(tl):
    construct, known = tl.block_type.__init__, {}

    def init(block_type, element_ty, shape):
        key = (element_ty.name, *map(operator.index, shape))
        if key not in known:
            construct(block_type, element_ty, shape)
            known[key] = dict(vars(block_type))
        vars(block_type).update(known[key])

    tl.block_type.__init__ = init


def _patch_the_language_once(interpreter):
    patch_and_call, patched = interpreter.InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return patch_and_call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call


def _load_blocks_as_slices(interpreter):
    """A descriptor's load would build one pointer for each element."""

    def load(builder, descriptor, indices, *_, **__):
        element = descriptor.base.dtype.element_ty
        (rows, columns), (stride, _), (top, left) = (
            [int(handle.data.item()) for handle in handles]
            for handles in (descriptor.shape, descriptor.strides, indices)
        )
        block = np.zeros(descriptor.block_shape, interpreter._get_np_dtype(element))
        size = block.itemsize
        assert min(top, left) >= 0
        assert left * size % 16 == 0
        memory = ctypes.c_byte * (((rows - 1) * stride + columns) * size)
        memory = memory.from_address(descriptor.base.data.item())
        matrix = np.ndarray((rows, columns), block.dtype, memory, strides=(stride * size, size))
        inside = matrix[top : top + block.shape[0], left : left + block.shape[1]]
        block[: inside.shape[0], : inside.shape[1]] = inside
        return interpreter.TensorHandle(block, element)

    interpreter.InterpreterBuilder.create_descriptor_load = load
