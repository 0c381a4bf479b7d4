"""Numba intrinsics for raw memory, calls by address, and SIMD."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba
from llvmlite import binding, ir
from numba import extending, types
from numba.extending import intrinsic as untyped_intrinsic

from streammetrics.kernels.native.jit_cache import Code as Code
from streammetrics.kernels.native.jit_cache import compile_on_first_call as compile_on_first_call
from streammetrics.kernels.native.jit_cache import compile_stage as compile_stage

intrinsic: Callable[..., Callable[..., Any]] = untyped_intrinsic
register_jitable: Callable[[Code], Code] = extending.register_jitable
CACHE_LINE_BYTES = 64
_I32, _I64 = ir.IntType(32), ir.IntType(64)

# Numba stores 16-bit floats as integers, which `to_number` widens one at a time.
STORAGE_DTYPES = {"float16": "int16", "bfloat16": "int16", "bool": "uint8"}
INFINITY_BITS = {
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0x7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
}


def _call_llvm(builder: Any, intrinsic_name: str, return_type: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    name = f"llvm.{intrinsic_name}"
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, function_type, name), values)


def _broadcast_value(builder: Any, value: Any, lane_count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, lane_count)(None), value, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, lane_count)(None))


def _get_storage_type(dtype: Any) -> Any:
    """Return the Numba storage type for a constant that is a dtype's name or a NumPy dtype."""
    if isinstance(dtype, types.DType):
        return dtype.dtype
    return getattr(types, STORAGE_DTYPES.get(dtype.literal_value, dtype.literal_value))


@intrinsic(prefer_literal=True)
def to_pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(_get_storage_type(dtype))(types.int64, dtype), generate_code


@intrinsic
def to_record(typing_context: Any, address: Any, dtype: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return dtype.dtype(types.int64, dtype), generate_code


@intrinsic(prefer_literal=True)
def allocate_stack(typing_context: Any, size: Any) -> Any:
    """Return the address of `size` bytes of stack, which are valid until the calling function returns."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():  # otherwise a loop would allocate at each iteration
            memory = builder.alloca(_I64, _I64(size.literal_value // 8))
            builder.store(_I64(0), memory)
        return builder.ptrtoint(memory, _I64)

    return types.int64(size), generate_code


@intrinsic
def call_address(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with the integers in `arguments`, and return its integer result."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [builder.extract_value(args[1], index) for index in range(len(arguments))]
        function_type = ir.FunctionType(_I64, [_I64] * len(values))
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), values)

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate_code


@intrinsic
def prefetch_line(typing_context: Any, address: Any) -> Any:
    """Prefetch the cache line at `address`. Any address is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _call_llvm(
            builder,
            "prefetch.p0",
            ir.VoidType(),
            builder.inttoptr(args[0], ir.IntType(8).as_pointer()),
            _I32(0),
            _I32(3),
            _I32(1),
        )

    return types.void(types.int64), generate_code


def _has_f16c() -> bool:
    """Return whether Numba targets the host processor, and that has an instruction to widen a float16."""
    is_for_host = numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None and numba.config.ENABLE_AVX
    with suppress(RuntimeError):  # LLVM cannot list the features of every processor.
        return bool(is_for_host and binding.get_host_cpu_features().get("f16c"))
    return False


def _widen_float16(builder: Any, half: Any) -> Any:
    """Widen a float16 with bit operations, since without F16C LLVM calls a runtime function that Numba lacks."""
    bits, float32_type = builder.zext(half, _I32), ir.FloatType()
    magnitude, sign = builder.and_(bits, _I32(0x7FFF)), builder.shl(builder.and_(bits, _I32(0x8000)), _I32(16))
    is_finite = builder.icmp_signed("<", magnitude, _I32(INFINITY_BITS["float16"]))
    exponent_shift = builder.select(is_finite, _I32((127 - 15) << 23), _I32((255 - 31) << 23))
    normal = builder.add(builder.shl(magnitude, _I32(13)), exponent_shift)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, float32_type), float32_type(2.0**-24)), _I32)
    unsigned = builder.select(builder.icmp_signed("<", magnitude, _I32(0x400)), subnormal, normal)
    return builder.bitcast(builder.or_(unsigned, sign), float32_type)


@intrinsic(prefer_literal=True)
def to_number(typing_context: Any, stored_value: Any, dtype: Any) -> Any:
    """Return `stored_value` as a number: 16-bit floats are widened to float32, and other types are unchanged."""
    name = dtype.literal_value

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if name == "float16":
            if not _has_f16c():
                return _widen_float16(builder, args[0])
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())
        if name == "bfloat16":
            bits = builder.shl(builder.zext(args[0], _I32), _I32(16))
            return builder.bitcast(bits, ir.FloatType())
        return args[0]

    return (types.float32 if name.endswith("float16") else stored_value)(stored_value, dtype), generate_code


def get_sort_key_dtype(dtype: str) -> str:
    """Return the signed integer type with the width of `dtype`, which is that of its sort keys."""
    return f"int{getattr(types, STORAGE_DTYPES.get(dtype, dtype)).bitwidth}"


def _emit_sort_keys(builder: Any, bits: Any, dtype: str) -> Any:
    """Emit integer keys that sort as the values do, with -0.0 equal to 0.0 and NaN above infinity.

    Unlike a float maximum, their maximum vectorises without fast-math and needs no 16-bit float arithmetic.
    """
    sign_bit = 1 << int(get_sort_key_dtype(dtype)[3:]) - 1
    if dtype.startswith("uint"):
        return builder.xor(bits, bits.type(-sign_bit))
    if dtype not in INFINITY_BITS:
        return bits
    magnitude = builder.and_(bits, bits.type(sign_bit - 1))
    is_negative = builder.icmp_signed("<=", bits, bits.type(INFINITY_BITS[dtype] - sign_bit))
    return builder.select(is_negative, builder.neg(magnitude), magnitude)


@intrinsic(prefer_literal=True)
def to_sort_key(typing_context: Any, bits: Any, dtype: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_sort_keys(builder, args[0], dtype.literal_value)

    return bits(bits, dtype), generate_code


@intrinsic(prefer_literal=True)
def find_max_key(typing_context: Any, start: Any, tail_offset: Any, lanes: Any, dtype: Any) -> Any:
    """Return the maximum key among `tail_offset + lanes` contiguous values, and its first index.

    Two overlapping vectors cover any length from `lanes` to twice that with no scalar remainder, which dominates the
    time of an auto-vectorised loop.
    """
    lane_count, name = lanes.literal_value, dtype.literal_value

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        call_llvm = partial(_call_llvm, builder)
        element_type = context.get_value_type(signature.args[0].dtype)
        vector_type, mask_type = ir.VectorType(element_type, lane_count), ir.IntType(lane_count)
        front_keys, back_keys = (
            _emit_sort_keys(builder, builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1), name)
            for address in (args[0], builder.gep(args[0], [args[1]]))
        )
        pairwise_max = call_llvm(f"smax.v{lane_count}{element_type}", vector_type, front_keys, back_keys)
        max_key = call_llvm(f"vector.reduce.smax.v{lane_count}{element_type}", element_type, pairwise_max)
        broadcast_max = _broadcast_value(builder, max_key, lane_count)
        front_matches, back_matches = (
            builder.zext(builder.bitcast(builder.icmp_signed("==", keys, broadcast_max), mask_type), _I64)
            for keys in (front_keys, back_keys)
        )
        match_bits = builder.or_(front_matches, builder.shl(back_matches, args[1]))
        index = call_llvm("cttz.i64", _I64, match_bits, ir.IntType(1)(1))
        values = [builder.sext(max_key, _I64), index]
        return context.make_tuple(builder, signature.return_type, values)

    return types.UniTuple(types.int64, 2)(start, types.int64, lanes, dtype), generate_code


@intrinsic(prefer_literal=True)
def find_keys_at_least(typing_context: Any, start: Any, min_key: Any, lanes: Any, dtype: Any) -> Any:
    """Return a bit mask of the `lanes` contiguous values whose sort keys are at least `min_key`."""
    lane_count, name = lanes.literal_value, dtype.literal_value

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type = context.get_value_type(signature.args[0].dtype)
        vector_type = ir.VectorType(element_type, lane_count)
        keys = _emit_sort_keys(builder, builder.load(builder.bitcast(args[0], vector_type.as_pointer()), align=1), name)
        min_keys = _broadcast_value(builder, builder.trunc(args[1], element_type), lane_count)
        return builder.zext(builder.bitcast(builder.icmp_signed(">=", keys, min_keys), ir.IntType(lane_count)), _I64)

    return types.int64(start, types.int64, lanes, dtype), generate_code


@intrinsic
def count_trailing_zeros(typing_context: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, which must not be 0."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "cttz.i64", _I64, args[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate_code


@register_jitable
def align_to_cache_line(size: int) -> int:
    """Round a byte count or an address up to a multiple of the cache line size."""
    return (size + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES * CACHE_LINE_BYTES


malloc = types.ExternalFunction("malloc", types.int64(types.int64))
free = types.ExternalFunction("free", types.void(types.int64))
release_gil = types.ExternalFunction("PyEval_SaveThread", types.int64())
acquire_gil = types.ExternalFunction("PyEval_RestoreThread", types.void(types.int64))
decrement_reference = types.ExternalFunction("Py_DecRef", types.void(types.int64))
is_error_set = types.ExternalFunction("PyErr_Occurred", types.int64())
_call_object = types.ExternalFunction("PyObject_CallNoArgs", types.int64(types.int64))
_is_true = types.ExternalFunction("PyObject_IsTrue", types.int32(types.int64))


@register_jitable
def call_predicate(function: int) -> Any:
    """Call a built-in `function` with no arguments. Return its truth value, or True if it raised an exception."""
    result = _call_object(function)
    if not result:
        return True
    is_true = _is_true(result) > 0
    decrement_reference(result)
    return is_true
