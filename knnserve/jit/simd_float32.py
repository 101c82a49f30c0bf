"""SIMD intrinsics on vectors of 32 float32 lanes, for use inside kernels.

LLVM lowers them to the vector registers that the CPU has. The search needs them because Numba's
auto-vectoriser can neither keep accumulators in registers across a loop nor convert a comparison to
a bit mask. An `offset` is a flat element index in C order, whatever the array's shape. Kernels call
an intrinsic without its `builder` parameter.
"""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

VECTOR_WIDTH = 32
#: The type of a vector in annotations. It exists only inside Numba.
Float32Vector = Any

_FLOAT32_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_INT32 = ir.IntType(32)
_INT32_VECTOR = ir.VectorType(_INT32, VECTOR_WIDTH)


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type that wraps an LLVM vector type."""

    def __init__(self, llvm_type: Any) -> None:
        super().__init__(str(llvm_type))
        self.llvm_type = llvm_type


register_model(VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, numba_type.llvm_type)
)
_VECTOR_TYPE = VectorType(_FLOAT32_VECTOR)
#: Maps each byte to the indices of its set bits, packed as one byte per index.
_BIT_INDEX_TABLE = ir.ArrayType(ir.IntType(64), 256)(
    [
        int.from_bytes(bytes(bit for bit in range(8) if byte >> bit & 1), "little")
        for byte in range(256)
    ]
)


def define_intrinsic(
    return_type: Any, *parameter_types: Any
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit(builder, *arguments)` into a Numba intrinsic.

    None in `parameter_types` stands for any array, which `emit` receives as a data pointer.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            unwrapped = [
                context.make_array(numba_type)(context, builder, value).data
                if declared_type is None
                else value
                for declared_type, numba_type, value in zip(
                    parameter_types, signature.args, arguments, strict=True
                )
            ]
            return emit(builder, *unwrapped)

        def resolve_signature(*argument_types: Any) -> Any:
            resolved_types = (
                declared_type or numba_type
                for declared_type, numba_type in zip(parameter_types, argument_types, strict=True)
            )
            return return_type(*resolved_types), generate_code

        # Numba infers the arity from the typing function's signature, so it cannot take *args.
        return intrinsic(
            [
                lambda _, a: resolve_signature(a),
                lambda _, a, b: resolve_signature(a, b),
                lambda _, a, b, c: resolve_signature(a, b, c),
                lambda _, a, b, c, d: resolve_signature(a, b, c, d),
                lambda _, a, b, c, d, e: resolve_signature(a, b, c, d, e),
                lambda _, a, b, c, d, e, f: resolve_signature(a, b, c, d, e, f),
            ][len(parameter_types) - 1]
        )

    return decorate


def emit_vector_pointer(
    builder: Any, data: Any, offset: Any, vector_type: Any = _FLOAT32_VECTOR
) -> Any:
    """Emit a pointer to the vector of `vector_type` that starts at `data[offset]`."""
    return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())


def emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: list[int]) -> Any:
    """Emit a vector of the `lane_indices` of the concatenation of `first` and `second`."""
    return builder.shuffle_vector(
        first, second, ir.VectorType(_INT32, len(lane_indices))(lane_indices)
    )


def emit_broadcast(builder: Any, scalar: Any, lane_count: int = VECTOR_WIDTH) -> Any:
    """Emit a vector with `scalar` in each of `lane_count` lanes."""
    undefined = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    return emit_shuffle(
        builder, builder.insert_element(undefined, scalar, _INT32(0)), undefined, [0] * lane_count
    )


def _emit_compare_select(builder: Any, comparison: str, first: Any, second: Any) -> Any:
    """Emit `first if first <comparison> second else second` per lane. NaN selects `second`."""
    return builder.select(builder.fcmp_ordered(comparison, first, second), first, second)


@define_intrinsic(_VECTOR_TYPE, None, types.int64)
def load_vector(builder: Any, data: Any, offset: Any) -> Any:
    """Return the vector that starts at `data[offset]`."""
    return builder.load(emit_vector_pointer(builder, data, offset), align=4)


@define_intrinsic(types.none, None, types.int64, _VECTOR_TYPE)
def store_vector(builder: Any, data: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `data`, starting at `offset`."""
    builder.store(vector, emit_vector_pointer(builder, data, offset), align=4)
    return cgutils.voidptr_t(None)


@define_intrinsic(types.none, None, types.int64)
def prefetch_vector(builder: Any, data: Any, offset: Any) -> Any:
    """Prefetch the two cache lines of the vector at `offset`, which may be out of bounds."""
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    prefetch_function = cgutils.get_or_insert_function(
        builder.module, function_type, "llvm.prefetch.p0"
    )
    for cache_line_offset in 0, VECTOR_WIDTH // 2:
        pointer = builder.gep(data, [builder.add(offset, offset.type(cache_line_offset))])
        builder.call(
            prefetch_function,
            [builder.bitcast(pointer, cgutils.voidptr_t), *map(_INT32, (0, 3, 1))],
        )
    return cgutils.voidptr_t(None)


@define_intrinsic(_VECTOR_TYPE, types.float32)
def broadcast_scalar(builder: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return emit_broadcast(builder, scalar)


@define_intrinsic(_VECTOR_TYPE, None, types.int64)
def broadcast_element(builder: Any, data: Any, offset: Any) -> Any:
    """Return a vector with `data[offset]` in every lane."""
    return emit_broadcast(builder, builder.load(builder.gep(data, [offset])))


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def add_squared_difference(builder: Any, total: Any, first: Any, second: Any) -> Any:
    """Return `total + (first - second) ** 2`, fused if the CPU supports it."""
    difference = builder.fsub(first, second)
    return builder.fadd(
        total, builder.fmul(difference, difference, flags=["contract"]), flags=["contract"]
    )


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def add_product(builder: Any, total: Any, first: Any, second: Any) -> Any:
    """Return `total + first * second`, fused if the CPU supports it."""
    return builder.fadd(total, builder.fmul(first, second, flags=["contract"]), flags=["contract"])


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def clamp_vector(builder: Any, vector: Any, low: Any, high: Any) -> Any:
    """Return `min(max(vector, low), high)`, or NaN in the lanes where `high` is NaN."""
    return _emit_compare_select(builder, "<", _emit_compare_select(builder, ">", vector, low), high)


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def compute_minimum(builder: Any, vector: Any, other: Any) -> Any:
    """Return the lane-wise minimum, or `other` in the lanes where `vector` is NaN."""
    return _emit_compare_select(builder, "<", vector, other)


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def compute_maximum(builder: Any, vector: Any, other: Any) -> Any:
    """Return the lane-wise maximum, or `other` in the lanes where `vector` is NaN."""
    return _emit_compare_select(builder, ">", vector, other)


def _emit_reduction(builder: Any, combine: Callable[[Any, Any], Any], vector: Any) -> Any:
    """Emit a horizontal reduction that applies `combine` to halves until one lane remains."""
    while half := vector.type.count // 2:
        vector = combine(
            *(
                emit_shuffle(builder, vector, vector, [*range(start, start + half)])
                for start in (0, half)
            )
        )
    return builder.extract_element(vector, _INT32(0))


def _emit_bit_mask(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(VECTOR_WIDTH)), ir.IntType(64))


def _emit_masked_increment(builder: Any, counts: Any, mask: Any) -> None:
    """Emit `counts += mask`. A true lane sign-extends to -1, so it is subtracted."""
    builder.store(builder.sub(builder.load(counts), builder.sext(mask, _INT32_VECTOR)), counts)


@define_intrinsic(types.float32, _VECTOR_TYPE)
def reduce_max(builder: Any, vector: Any) -> Any:
    """Return the maximum over the lanes of `vector`, which must not contain NaN."""
    return _emit_reduction(builder, partial(_emit_compare_select, builder, ">"), vector)


def _emit_ranks(builder: Any, vector: Any, count: Any) -> Any:
    """Emit each lane's rank: how many of the first `count` lanes are less than or equal to it."""
    elements = builder.bitcast(
        cgutils.alloca_once_value(builder, vector), ir.FloatType().as_pointer()
    )
    ranks = cgutils.alloca_once_value(builder, _INT32_VECTOR(None))
    with cgutils.for_range(builder, count) as loop:
        other = builder.load(builder.gep(elements, [loop.index]))
        _emit_masked_increment(
            builder, ranks, builder.fcmp_ordered("<=", emit_broadcast(builder, other), vector)
        )
    return builder.load(ranks)


@define_intrinsic(types.int64, None, _VECTOR_TYPE, types.int64)
def store_ranks(builder: Any, data: Any, vector: Any, count: Any) -> Any:
    """Write each lane's rank among the first `count` lanes to int32 `data`. Return their sum."""
    ranks = _emit_ranks(builder, vector, count)
    builder.store(ranks, emit_vector_pointer(builder, data, count.type(0), _INT32_VECTOR), align=4)
    return builder.zext(_emit_reduction(builder, builder.add, ranks), count.type)


@define_intrinsic(types.float32, _VECTOR_TYPE, types.int64, types.int64)
def select_by_rank(builder: Any, vector: Any, count: Any, rank: Any) -> Any:
    """Return the `rank`-th smallest of the first `count` lanes, or infinity if there is none."""
    min_ranks = emit_broadcast(builder, builder.trunc(rank, _INT32))
    has_min_rank = builder.icmp_signed(">=", _emit_ranks(builder, vector, count), min_ranks)
    candidates = builder.select(has_min_rank, vector, _FLOAT32_VECTOR([inf] * VECTOR_WIDTH))
    return _emit_reduction(builder, partial(_emit_compare_select, builder, "<"), candidates)


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, types.int64)
def mask_trailing_lanes(builder: Any, vector: Any, count: Any) -> Any:
    """Return `vector` with NaN in every lane from index `count` onwards."""
    counts = emit_broadcast(builder, builder.trunc(count, _INT32))
    is_leading = builder.icmp_signed("<", _INT32_VECTOR([*range(VECTOR_WIDTH)]), counts)
    return builder.select(is_leading, vector, _FLOAT32_VECTOR([nan] * VECTOR_WIDTH))


@define_intrinsic(_VECTOR_TYPE, _VECTOR_TYPE, _VECTOR_TYPE)
def shift_lanes(builder: Any, previous: Any, vector: Any) -> Any:
    """Return `vector` shifted up by one lane, with the last lane of `previous` in lane 0."""
    return emit_shuffle(
        builder, previous, vector, list(range(VECTOR_WIDTH - 1, 2 * VECTOR_WIDTH - 1))
    )


@define_intrinsic(types.int64, _VECTOR_TYPE, types.float32)
def compare_less_equal(builder: Any, vector: Any, limit: Any) -> Any:
    """Return the bit mask of the lanes that are at most `limit`. NaN lanes are never set."""
    return _emit_bit_mask(
        builder, builder.fcmp_ordered("<=", vector, emit_broadcast(builder, limit))
    )


@define_intrinsic(types.int64, None, types.int64, types.uint32, types.uint32)
def compare_in_range(builder: Any, data: Any, offset: Any, start: Any, stop: Any) -> Any:
    """Return the bit mask of the uint32 lanes at `offset` in [`start`, `stop`), modulo 2**32."""
    elements = builder.load(emit_vector_pointer(builder, data, offset, _INT32_VECTOR), align=4)
    relative_elements = builder.sub(elements, emit_broadcast(builder, start))
    range_length = builder.sub(stop, start)
    return _emit_bit_mask(
        builder,
        builder.icmp_unsigned("<", relative_elements, emit_broadcast(builder, range_length)),
    )


@define_intrinsic(types.int64, None, types.int64, types.float32)
def count_less_equal(builder: Any, data: Any, count: Any, limit: Any) -> Any:
    """Count the elements at most `limit` in the first `count`, rounded up to whole vectors."""
    counts = cgutils.alloca_once_value(builder, _INT32_VECTOR(None))
    with cgutils.for_range_slice(builder, count.type(0), count, count.type(VECTOR_WIDTH)) as (
        offset,
        _,
    ):
        vector = builder.load(emit_vector_pointer(builder, data, offset), align=4)
        _emit_masked_increment(
            builder, counts, builder.fcmp_ordered("<=", vector, emit_broadcast(builder, limit))
        )
    return builder.zext(_emit_reduction(builder, builder.add, builder.load(counts)), count.type)


@define_intrinsic(types.int64, types.int64)
def count_set_bits(builder: Any, bits: Any) -> Any:
    """Return the population count of `bits`."""
    return builder.ctpop(bits)


@define_intrinsic(types.int64, types.int64)
def count_trailing_zeros(builder: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`, which must not be 0."""
    return builder.cttz(bits, cgutils.true_bit)


@define_intrinsic(types.int64, None, types.int64, types.int64, types.int64)
def store_bit_indices(
    builder: Any, data: Any, output_index: Any, bits: Any, base_index: Any
) -> Any:
    """Write `base_index + bit` for each set bit to the int32 array `data`, without branching.

    Return the index after the last element written. Up to 8 further elements are overwritten.
    """
    table = builder.module.globals.get("set_bits") or cgutils.global_constant(
        builder, "set_bits", _BIT_INDEX_TABLE
    )
    index_vector_type, integer_type = ir.VectorType(_INT32, 8), bits.type
    for start in range(0, VECTOR_WIDTH, 8):
        byte = builder.and_(builder.lshr(bits, integer_type(start)), integer_type(255))
        packed = builder.load(builder.gep(table, [integer_type(0), byte]))
        bit_indices = builder.zext(
            builder.bitcast(packed, ir.VectorType(ir.IntType(8), 8)), index_vector_type
        )
        base_indices = emit_broadcast(
            builder, builder.trunc(builder.add(base_index, integer_type(start)), _INT32), 8
        )
        builder.store(
            builder.add(bit_indices, base_indices),
            emit_vector_pointer(builder, data, output_index, index_vector_type),
            align=4,
        )
        output_index = builder.add(output_index, builder.ctpop(byte))
    return output_index
