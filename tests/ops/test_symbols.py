"""A symbol does what the NumPy or Python scalar that it stands for would do."""

import cmath
import itertools
import math
import numbers
import operator

import numpy as np
import pytest
import scipy.special

from tests.support.interpreter import check_op2, evaluate, finish, operations

DTYPES = "? i1 u1 i4 i8 u8 f4 f8 c8".split()
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne".split()


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_on_every_pair_of_dtypes(name):
    for a, b in itertools.product(DTYPES, repeat=2):
        check_op2(getattr(operator, name), a, b)


@pytest.mark.parametrize("name", OPERATORS)
def test_python_numbers_are_weak(name):
    op = getattr(operator, name)
    for dtype, c in itertools.product(DTYPES, (True, 3, -2, 300, 2**63, 0.3, 2j)):
        if (dtype, c) in (("?", 2**63), ("f8", 2j)) and name in ("pow", *OPERATORS[-6:]):
            continue  # Python raises there; the graph has the mathematical answer.
        check_op2(lambda a, b, c=c: op(a, c), dtype, bool)
        check_op2(lambda a, b, c=c: op(c, a), dtype, bool)
    for dtype in DTYPES:
        check_op2(lambda a, b, p: op(a, p - 1), dtype, bool, indices=(0, 1, 4, 300))


@pytest.mark.parametrize("name", OPERATORS)
def test_python_numbers_among_themselves(name):
    op = getattr(operator, name)
    for left, right in itertools.product((bool, int, float), repeat=2):
        values = lambda dtype: np.array([-3, 0, 1, 7], dtype)
        check_op2(lambda a, b, x=left, y=right: op(x(a), y(b)), "i1", "i1", values=values, typed=name != "pow")


@pytest.mark.parametrize(
    "op",
    [
        lambda v, i, j: i * j * j,
        lambda v, i, j: (i << 31) + (j << 31),
        lambda v, i, j: -(i << 31) - (j << 31) - 1,
        lambda v, i, j: i << 32,
        lambda v, i, j: i**3,
        lambda v, i, j: 2 ** (i >> 25),
    ],
)
def test_a_python_int_past_64_bits_is_an_error_not_a_wrap(op):
    assert evaluate(finish(op), v0=0, i=1000, j=999) == (op(0, 1000, 999),)
    with np.errstate(all="ignore"), pytest.raises(OverflowError, match="opkernel.*64 bits"):
        evaluate(finish(op), v0=0, i=2**31, j=2**31)


def test_checks_that_cannot_fire_are_left_out():
    assert not finish(lambda v, i, j: v / (i + 1) + (i - j) % 7 // (j + 2) + 3 * i).graph.faults
    assert not finish(lambda v, i, j: v + (i & 63) + (i < j), np.int8).graph.faults
    assert finish(lambda v, i, j: v + i, np.int8).graph.faults


UNARY = """negative positive absolute fabs sign square conjugate invert logical_not sqrt cbrt exp log1p tanh
floor ceil trunc rint isnan isinf isfinite signbit deg2rad rad2deg bitwise_count real imag angle round
isposinf isneginf"""
BINARY = """minimum maximum fmin fmax fmod copysign hypot arctan2 logaddexp logical_and logical_or logical_xor
heaviside float_power divmod greater not_equal subtract"""


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_ufuncs(name):
    for dtype in DTYPES[name in ("angle", "round") and 3 : -1 if name.endswith("inf") else None]:
        check_op2(lambda a, b: getattr(np, name)(a), dtype, bool)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_ufuncs(name):
    for a, b in [*zip(DTYPES, DTYPES, strict=True), ("i8", "u8"), ("f4", "i1"), ("?", "f8")]:
        check_op2(getattr(np, name), a, b)


@pytest.mark.parametrize("name", "erf erfc gamma gammaln expit logit ndtr entr exp10 xlogy xlog1py rel_entr".split())
def test_special_functions(name):
    f = getattr(scipy.special, name)
    for dtype in ("f4", "f8", "i4"):
        check_op2(
            f if f.nin == 2 else lambda a, b: f(a),
            dtype,
            dtype,
            values=lambda d: np.array([0, 0.25, 0.75, 1, -2], d),
        )


@pytest.mark.parametrize("exponent", [-3, -2.5, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2.0, 2.5, 3, 4])
def test_small_exponents_need_no_power(exponent):
    check_op2(lambda a, b: a**exponent, "f4", bool)
    assert "power" not in operations(finish(lambda v: v**exponent))


@pytest.mark.parametrize(
    "op",
    [
        lambda a, b: math.exp(a) + math.log(b) - math.sqrt(a),
        lambda a, b: math.pow(a, b),
        lambda a, b: math.hypot(a, b, 2),
        lambda a, b: math.log(a, 2),
        lambda a, b: (math.floor(a), math.isnan(a), math.atan2(a, b), math.fabs(b)),
        lambda a, b: a / math.sqrt(2 * math.pi),
        lambda a, b, p: a * math.sqrt(p) + math.floor(p / 2),
        lambda a, b: math.isclose(a, b, abs_tol=1),
        lambda a, b: (np.float32(a), np.float64(a), float(a), bool(a), complex(a, b), np.complex64(a)),
        lambda a, b: int(a),
        lambda a, b: round(a),
        lambda a, b: round(a, 1),
        lambda a, b: np.int8(float(a) * 30),
        lambda a, b: (a.astype(np.float32), a.item(), a.real, a.imag, a.conjugate(), abs(a)),
        lambda a, b: a.view(np.uint32),
        lambda a, b: a.bit_count(),
        lambda a, b: a.is_integer(),
        lambda a, b: divmod(a, b),
        lambda a, b: np.where(a < b, a, 0),
        lambda a, b: (np.clip(a, 0, 2), np.clip(a, b, None), a.clip(-1.5, 1), np.nan_to_num(a)),
        lambda a, b: np.isclose(a, b),
        lambda a, b: sum([a, b, 1]),
        lambda a, b: np.float32(2) * a + np.array(3) * b,
        lambda a, b: type(a)(1) + a.dtype.type(a < b) + (a.dtype == np.float32),
        lambda a, b: np.finfo(np.float32).eps * a,
        lambda a, b, p: (a < b) + (a < b) + ((p < 3) + (p < 2)),
        lambda a, b, p: (a, b)[p > 2],
        lambda a, b, p: (a, b, a - b)[p % 3],
        lambda a, b: (np.min([a, b]), np.max((a, b, 1)), np.sinc(a / 4)),
        lambda a, b, p: (not a, ~p, -(p < 1), (p < 1) & (p < 2), 1 / p),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_functions_and_casts(op, dtype):
    check_op2(op, dtype, dtype)


def test_complex_numbers():
    check_op2(lambda a, b: (a * b.conjugate() + 1j, abs(a) ** 2, a.real < b.imag, a**2, bool(a)), "c8", "c16")
    check_op2(lambda a, b: (cmath.exp(1j * a.real), cmath.phase(b)), "c16", "c16")


def test_python_numbers_round_as_they_do_in_python():
    for z in (2 - 3j, 3 + 2j):
        assert evaluate(finish(lambda v, i, j, z=z: (i + 1j) / z), v0=0, i=3, j=0) == ((3 + 1j) / z,)
    large = 2**62 + 2**38 + 1
    assert evaluate(finish(lambda v: np.float32(int(v)), np.int64), v0=large) == (np.float32(large),)


def test_math_never_raises_and_keeps_the_dtype():
    with np.errstate(all="ignore"):
        found = evaluate(finish(lambda x: (math.log(x), math.sqrt(x - 1), math.log(0), math.sqrt(4))), v0=0)
    assert [type(x) for x in found] == [np.float32, np.float32, np.float64, np.float64]
    np.testing.assert_array_equal(found, [-np.inf, np.nan, -np.inf, 2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cast_to_float16_rounds(dtype):
    op = finish(lambda v: np.float16(v), dtype)
    values = [0.1, 1 + 2**-11, 1 + 3 * 2**-11, -2049, 65519, 65520, 2**-25, 3 * 2**-25, 1e30, np.inf, np.nan]
    with np.errstate(all="ignore"):
        found = [evaluate(op, v0=x)[0] for x in values]
        np.testing.assert_array_equal(found, np.array(values, dtype).astype(np.float16))


@pytest.mark.parametrize(
    "op",
    [
        lambda a, b: a if isinstance(a, float) else b,
        lambda a, b: a if isinstance(a, np.float32 | int) else b,
        lambda a, b: a if isinstance(a, numbers.Integral) else b,
        lambda a, b: a if type(a) is np.float32 else b,
        lambda a, b: a if type(a) in (np.int32, np.float64) else b,
        lambda a, b: a if issubclass(type(a), np.floating) else b,
        lambda a, b: a if np.issubdtype(a.dtype, np.integer) else b,
        lambda a, b: a if hasattr(a, "bit_count") or a.dtype.kind == "f" else b,
        lambda a, b, p: a if isinstance(p, int) and type(p) is int and np.isscalar(a) else b,
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
def test_type_tests_take_the_true_branch(op, dtype):
    check_op2(op, dtype, dtype)
