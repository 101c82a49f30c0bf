"""Lane-wise arithmetic on the float32 vectors of `simd_float32`, for use inside kernels."""

from math import log
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from knnserve.jit.simd_float32 import (
    VECTOR_WIDTH,
    VectorType,
    define_intrinsic,
    emit_broadcast,
    emit_vector_pointer,
)

_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_INT32_VECTOR = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)
_VECTOR_TYPE = VectorType(_FLOAT32_VECTOR)
_MANTISSA_BIT_COUNT = 23
#: Adding this rounds a float32 to an integer, which the low bits of the sum then hold.
_ROUNDING_CONSTANT = 1.5 * 2**_MANTISSA_BIT_COUNT
#: A polynomial approximation of 2**x on [-0.5, 0.5], from the highest degree to the constant.
_EXP2_COEFFICIENTS = 0.009570102, 0.05591786, 0.24024744, 0.6931218, 0.9999993


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def add_vectors(builder: Any, first: Any, second: Any) -> Any:
    """Return `first + second`."""
    return builder.fadd(first, second)


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def subtract_vectors(builder: Any, first: Any, second: Any) -> Any:
    """Return `first - second`."""
    return builder.fsub(first, second)


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def multiply_vectors(builder: Any, first: Any, second: Any) -> Any:
    """Return `first * second`."""
    return builder.fmul(first, second)


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def divide_vectors(builder: Any, first: Any, second: Any) -> Any:
    """Return `first / second`."""
    return builder.fdiv(first, second)


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, types.float32)
def scale_vector(builder: Any, vector: Any, factor: Any) -> Any:
    """Return `vector * factor`."""
    return builder.fmul(vector, emit_broadcast(builder, factor))


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE, types.float32)
def add_scaled(builder: Any, total: Any, vector: Any, factor: Any) -> Any:
    """Return `total + vector * factor`, fused if the CPU supports it."""
    return _emit_multiply_add(builder, vector, emit_broadcast(builder, factor), total)


@define_intrinsic(types.none, None, types.int64, _VECTOR_TYPE, types.float32)
def accumulate_product(builder: Any, data: Any, offset: Any, vector: Any, factor: Any) -> Any:
    """Add `vector * factor` to the vector that starts at `data[offset]`."""
    pointer = emit_vector_pointer(builder, data, offset)
    factors = emit_broadcast(builder, factor)
    total = _emit_multiply_add(builder, vector, factors, builder.load(pointer, align=4))
    builder.store(total, pointer, align=4)
    return cgutils.voidptr_t(None)


@define_intrinsic(types.float32, _VECTOR_TYPE)
def reduce_sum(builder: Any, vector: Any) -> Any:
    """Return the sum over the lanes of `vector`."""
    function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _FLOAT32_VECTOR])
    name = f"llvm.vector.reduce.fadd.v{VECTOR_WIDTH}f32"
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, [ir.FloatType()(0), vector], fastmath=["reassoc"])


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE)
def compute_square_root(builder: Any, vector: Any) -> Any:
    """Return the lane-wise square root."""
    function_type = ir.FunctionType(_FLOAT32_VECTOR, [_FLOAT32_VECTOR])
    name = f"llvm.sqrt.v{VECTOR_WIDTH}f32"
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, [vector])


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE)
def approximate_exp(builder: Any, vector: Any) -> Any:
    """Return the lane-wise exponential for lanes in [-80, 80], with a relative error below 1e-5."""
    exponent = builder.fmul(vector, _make_constant(1 / log(2)))
    rounded = builder.fadd(exponent, _make_constant(_ROUNDING_CONSTANT))
    fraction = builder.fsub(exponent, builder.fsub(rounded, _make_constant(_ROUNDING_CONSTANT)))
    power = _make_constant(_EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        power = _emit_multiply_add(builder, power, fraction, _make_constant(coefficient))
    exponent_bits = builder.shl(
        builder.bitcast(rounded, _INT32_VECTOR), _INT32_VECTOR([_MANTISSA_BIT_COUNT] * VECTOR_WIDTH)
    )
    bits = builder.add(builder.bitcast(power, _INT32_VECTOR), exponent_bits)
    return builder.bitcast(bits, _FLOAT32_VECTOR)


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, None, types.int32, types.float32)
def mask_equal_lanes(builder: Any, vector: Any, keys: Any, key: Any, fill_value: Any) -> Any:
    """Return `vector` with `fill_value` in the lanes where the int32 array `keys` equals `key`."""
    lane_keys = builder.load(builder.bitcast(keys, _INT32_VECTOR.as_pointer()), align=4)
    is_equal = builder.icmp_signed("==", lane_keys, emit_broadcast(builder, key))
    return builder.select(is_equal, emit_broadcast(builder, fill_value), vector)


def _make_constant(value: float) -> Any:
    return _FLOAT32_VECTOR([value] * VECTOR_WIDTH)


def _emit_multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(first, second, flags=["contract"]), addend, flags=["contract"])
