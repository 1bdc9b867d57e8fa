"""Fixed-width vectors for Numba kernels.

Numba's loop vectoriser will not keep a row in registers across table look-ups, nor count bits a byte at a
time. These intrinsics emit LLVM's portable vector operations, which it lowers to whatever the processor has
(AVX2, AVX-512, NEON), so that no compiler is needed at install time. Only the last few need an x86 processor.

Offsets count elements from the start of a C-contiguous array, and nothing is bounds-checked.
"""

import operator
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.imputils import impl_ret_borrowed
from numba.core.registry import cpu_target
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

from concap_scale.numba_cache import kernel

P = ParamSpec("P")
T = TypeVar("T")
Values = Sequence[ir.Value]
Lowering = tuple[Signature, Callable[..., ir.Value | None]]  # an intrinsic's types, and what generates its code

CACHE_LINE = 64
FLOATS = CACHE_LINE // 4  # in one line


def reduction(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a kernel whose float sums may be taken in any order, so that they vectorise."""
    return kernel(function, fastmath={"reassoc", "contract"})


def helper(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a function that only kernels call. It allocates nothing, so it counts no references to its arrays."""
    bare = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    if hasattr(cpu_target.options, "_nrt"):
        bare["_nrt"] = False
    return numba.njit(forceinline=True, error_model="numpy", **bare)(function)


def has(feature: str) -> bool:
    """Whether kernels are compiled for a processor with this LLVM feature. Numba's cache is keyed on the same."""
    return f"+{feature}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    skip = -raw.ctypes.data % CACHE_LINE
    return raw[skip : skip + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


class Vector(types.Type):
    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _address(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values, vector: types.Type
) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), context.get_value_type(vector).as_pointer())


def _call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, value: ir.Value) -> ir.Value:
    suffix = f"v{value.type.count}{value.type.element.intrinsic_name}"
    kind = ir.FunctionType(result, [value.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}"), [value])


def _repeat(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """Return an LLVM vector with `value` in every lane."""
    first = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), lanes), None))


def _take_lanes(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, first: int, count: int) -> ir.Value:
    """Return `count` consecutive lanes of two LLVM vectors, laid end to end."""
    picks = ir.Constant(ir.VectorType(cgutils.int32_t, count), list(range(first, first + count)))
    return builder.shuffle_vector(a, b, picks)


@intrinsic(prefer_literal=True)
def load(_: Context, array: types.Array, offset: types.Integer, lanes: types.IntegerLiteral) -> Lowering:
    """Return the `lanes` elements from `offset` on."""
    vector = Vector(array.dtype, lanes.literal_value)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.load(_address(context, builder, signature, args, vector), align=1)

    return vector(array, types.intp, lanes), generate


@intrinsic
def starting_at(_: Context, array: types.Array, offset: types.Integer) -> Lowering:
    """Return the array from `offset` on, for `load` and `store` only: its shape is left as it was.

    The address is kept in one register. Left to itself, LLVM gives every access a base and an index, and Intel's
    cores split each such instruction in two.
    """

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        view = context.make_array(array)(context, builder, args[0])
        address = builder.gep(view.data, [args[1]])
        view.data = builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False)
        return impl_ret_borrowed(context, builder, array, view._getvalue())

    return array(array, types.intp), generate


@intrinsic
def store(_: Context, array: types.Array, offset: types.Integer, vector: Vector) -> Lowering:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        builder.store(args[2], _address(context, builder, signature, args, vector), align=1)

    return types.void(array, types.intp, vector), generate


@intrinsic(prefer_literal=True)
def zeros(_: Context, like: types.Array, lanes: types.IntegerLiteral) -> Lowering:
    """Return a vector of zeros with the element type of the array `like`."""
    vector = Vector(like.dtype, lanes.literal_value)
    return vector(like, lanes), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic(prefer_literal=True)
def splat(_: Context, value: types.Number, lanes: types.IntegerLiteral) -> Lowering:
    """Return a vector with `value` in every lane."""
    vector = Vector(value, lanes.literal_value)
    return vector(value, lanes), lambda _, builder, __, args: _repeat(builder, args[0], vector.lanes)


@intrinsic
def prefetch(_: Context, array: types.Array, offset: types.Integer) -> Lowering:
    """Ask for a line to be brought to the second-level cache. An offset outside the array does no harm."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> None:
        address = builder.bitcast(_address(context, builder, signature, args, array.dtype), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        to_read, second_level, data = map(cgutils.int32_t, (0, 2, 1))
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, to_read, second_level, data])

    return types.void(array, types.intp), generate


@intrinsic
def widen(_: Context, vector: Vector) -> Lowering:
    """Convert float32 lanes to float64."""
    wide = Vector(types.float64, vector.lanes)
    return wide(vector), lambda context, builder, _, args: builder.fpext(args[0], context.get_value_type(wide))


@intrinsic
def narrow(_: Context, vector: Vector) -> Lowering:
    """Convert float64 lanes to float32."""
    thin = Vector(types.float32, vector.lanes)
    return thin(vector), lambda context, builder, _, args: builder.fptrunc(args[0], context.get_value_type(thin))


@intrinsic
def as_floats(_: Context, vector: Vector) -> Lowering:
    """Convert int32 lanes to float32."""
    floats = Vector(types.float32, vector.lanes)
    return floats(vector), lambda context, builder, _, args: builder.sitofp(args[0], context.get_value_type(floats))


@intrinsic
def larger(_: Context, a: Vector, b: Vector) -> Lowering:
    """Return the larger of each pair of float lanes, or the lane of `b` if either is NaN."""
    return a(a, b), lambda _, builder, __, args: builder.select(builder.fcmp_ordered(">", *args), *args)


@intrinsic
def not_below(_: Context, a: Vector, b: Vector) -> Lowering:
    """Return int32 lanes with every bit set where the lane of `a` is at least that of `b`, or either is NaN."""
    mask = Vector(types.int32, a.lanes)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.sext(builder.fcmp_unordered(">=", *args), context.get_value_type(mask))

    return mask(a, b), generate


@intrinsic
def lowest_bit(_: Context, word: types.Integer) -> Lowering:
    """Return the position of the lowest set bit."""
    return word(word), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@intrinsic
def multiply_add(_: Context, a: Vector, b: Vector, c: Vector) -> Lowering:
    """Return `a * b + c` in float lanes, by one instruction where there is one."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.fadd(builder.fmul(*args[:2], flags=["contract"]), args[2], flags=["contract"])

    return a(a, b, c), generate


@intrinsic
def popcount(_: Context, vector: Vector) -> Lowering:
    """Count the set bits in each lane."""
    return vector(vector), lambda _, builder, __, args: _call_llvm(builder, "ctpop", args[0].type, args[0])


@intrinsic
def total(_: Context, vector: Vector) -> Lowering:
    """Sum the lanes of an unsigned or a float vector. Floats are added by halves, always in the same order."""

    def by_halves(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        sums, count = args[0], vector.lanes
        while count > 1:
            count //= 2
            low, high = (_take_lanes(builder, sums, sums, first, count) for first in (0, count))
            sums = builder.fadd(low, high)
        return builder.extract_element(sums, cgutils.int32_t(0))

    if isinstance(vector.dtype, types.Float):
        return vector.dtype(vector), by_halves

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        wide = builder.zext(args[0], ir.VectorType(ir.IntType(32), vector.lanes))
        return _call_llvm(builder, "vector.reduce.add", ir.IntType(32), wide)

    return types.uint32(vector), generate


@intrinsic
def bit_of_each(_: Context, vector: Vector, bit: types.Integer) -> Lowering:
    """Gather bit number `bit` of each of 32 integer lanes into one word."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        kind = args[0].type
        mask = builder.trunc(builder.shl(ir.Constant(args[1].type, 1), args[1]), kind.element)
        masks = _repeat(builder, mask, 32)
        is_set = builder.icmp_unsigned("!=", builder.and_(args[0], masks), ir.Constant(kind, None))
        return builder.bitcast(is_set, ir.IntType(32))

    return types.uint32(vector, types.intp), generate


def _lanewise(symbols: tuple[Callable[..., object], ...], on_integers: str, on_floats: str = "") -> None:
    """Make these Python operators apply an LLVM instruction to two vectors, lane by lane."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        is_float = isinstance(signature.return_type.dtype, types.Float)
        return getattr(builder, on_floats if is_float else on_integers)(*args)

    for symbol in symbols:
        type_callable(symbol)(lambda _: lambda a, b: a if isinstance(a, Vector) and a == b else None)
        lower_builtin(symbol, Vector, Vector)(generate)


_lanewise((operator.add, operator.iadd), "add", "fadd")
_lanewise((operator.sub,), "sub", "fsub")
_lanewise((operator.mul,), "mul", "fmul")
_lanewise((operator.xor,), "xor")
_lanewise((operator.and_,), "and_")
_lanewise((operator.or_, operator.ior), "or_")


# The rest are sums of products of bytes, which LLVM's portable vectors cannot express. They need AVX2.
#
# Each 32-bit lane holds four unsigned bytes of a point, and meets a word with four signed bytes of a slope. VNNI adds
# the four products to one 32-bit sum. Without it they go, two each, to a pair of 16-bit sums that wrap. `open_sums`,
# `add_products` and `close_sums` hide the difference: both give the same integers, if each 16-bit sum ends in range.
WIDE = has("avx512bw")
VNNI = has("avx512vnni" if WIDE else "avxvnni")
REGISTER = 16 if WIDE else 8  # 32-bit lanes

_BYTE_PAIRS = "avx512.pmaddubs.w.512" if WIDE else "avx2.pmadd.ub.sw"
_SHORT_PAIRS = "avx512.pmaddw.d.512" if WIDE else "avx2.pmadd.wd"
_BYTE_QUADS = f"avx512.vpdpbusd.{32 * REGISTER}"
_BYTES, _SHORTS, _WORDS = (ir.VectorType(ir.IntType(bits), 32 * REGISTER // bits) for bits in (8, 16, 32))


def _call_x86(builder: ir.IRBuilder, name: str, result: ir.Type, kind: ir.Type, *operands: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [kind] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}")
    return builder.call(function, [builder.bitcast(operand, kind) for operand in operands])


def _by_register(builder: ir.IRBuilder, operation: Callable[..., ir.Value], *vectors: ir.Value) -> ir.Value:
    """Apply `operation` to each register's worth of the int32 vectors, and join the results."""
    starts = range(0, vectors[0].type.count, REGISTER)
    split = ([_take_lanes(builder, v, v, at, REGISTER) for v in vectors] for at in starts)
    parts = [builder.bitcast(operation(*registers), _WORDS) for registers in split]
    while len(parts) > 1:
        parts = [_take_lanes(builder, a, b, 0, 2 * a.type.count) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


@helper
def open_sums(low: int, high: int) -> int:
    """Return the word that starts a lane's sums at `low` for its first two bytes, and at `high` for the others."""
    return low + high if VNNI else (high << 16) | (low & 0xFFFF)


@intrinsic
def add_products(_: Context, sums: Vector, points: Vector, words: types.Array, offset: types.Integer) -> Lowering:
    """Add the products of each lane of `points` with the word at `offset`."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        data = context.make_array(words)(context, builder, args[2]).data
        slope = _repeat(builder, builder.load(builder.gep(data, [args[3]])), REGISTER)

        def add(total: ir.Value, x: ir.Value) -> ir.Value:
            if VNNI:
                return _call_x86(builder, _BYTE_QUADS, _WORDS, _WORDS, total, x, slope)
            return builder.add(
                builder.bitcast(total, _SHORTS), _call_x86(builder, _BYTE_PAIRS, _SHORTS, _BYTES, x, slope)
            )

        return _by_register(builder, add, args[0], args[1])

    return sums(sums, points, words, types.intp), generate


@intrinsic
def close_sums(_: Context, sums: Vector) -> Lowering:
    """Return each lane's sum as one int32."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        if VNNI:
            return args[0]
        ones = ir.Constant(_SHORTS, [1] * _SHORTS.count)
        return _by_register(
            builder, lambda pairs: _call_x86(builder, _SHORT_PAIRS, _WORDS, _SHORTS, pairs, ones), args[0]
        )

    return sums(sums), generate
