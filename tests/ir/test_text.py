"""The IR's parser, printer and verifier."""

import pytest
from ir_evaluator import program_of

from ortweld import _native

EVERYTHING = """ortweld 2
%0 = input f32[N,4,6]
%1 = input i64[2,E]
%2 = sizes i64[M,24]
%3 = input f32[3*K,...]
%4 = input i32[?]
%5 = slice i64[1,E] %1 0 1 1
%6 = reshape i64[E] %5
%7 = gather f32[E,4,6] %0 %6
%8 = transpose f32[E,6,4] %7 0 2 1
%9 = slice f32[E,2,4] %8 1 5 2 -3
%10 = concat f32[E,8,4] %8 %9 1
%11 = reduce f32[E,1,4] %10 mean 1
%12 = input f32[4,24]
%13 = dot f32[E,1,24] %11 %12
%14 = reshape f32[E,24] %13
%15 = const f32 -inf
%16 = lt bool[E,24] %14 %15
%17 = select f32[E,24] %16 %14 %15 vote
%18 = broadcast f32[M,24] %15 %2
%19 = scatter f32[M,24] %18 %17 %6 add broadcast divide once reset max %15 plan %4 %4
%20 = cast e4m3[M,24] %19 saturate
%21 = const i64 -9223372036854775808
%22 = const f64 0.1
output %19 %20"""


def test_printing_gives_back_what_was_parsed():
    assert str(_native.Program.parse(EVERYTHING)) == EVERYTHING


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("[N,1]", "[3]", "[N,3]"),
        ("[N,C]", "[N,C]", "[N,C]"),
        ("[N,C]", "[M,8]", "[?,8]"),
        ("[N,...]", "[8]", ""),
    ],
)
def test_a_type_gains_what_follows_from_the_operands(a, b, result):
    program = program_of(f"input f32{a}", f"input f32{b}", "add f32 %0 %1", "output %2")
    assert f"%2 = add f32{result} %0 %1" in str(program)


START = ("input f32[N,4,6]", "input i64[E]", "sizes i64[M,24]", "input bool")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("neg f32 %4", "%4 is not defined yet"),
        ("neg f32", "too few operands"),
        ("neg f32 %0 %0", "too many operands"),
        ("neg f32 %0 1", "unexpected '1'"),
        ("neg f32 %2", "has sizes and no elements"),
        ("neg f32[N,24] %0", r"expected the shape \[N,24\], not \[N,4,6\]"),
        ("neg f32[N,4,7] %0", "expected the shape"),
        ("add f32 %0 %1", "operand 2 of add is i64, not f32"),
        ("exp i64 %1", "exp does not take i64"),
        ("lt f32 %0 %0", "lt gives bool"),
        ("\x1b[2J f32", r"unknown instruction '\?\[2J'"),
        ("input u8", "unknown type"),
        ("input f32[4", "expected a type such as"),
        ("input f32[a;b]", "bad size 'a;b'"),
        ("input f32[-1]", "bad size '-1'"),
        ("input f32[A*B]", "only one new name"),
        ("input f32[9999999999*9999999999]", "too large"),
        (f"input f32[{'1,' * 33}]", "more than 32 dimensions"),
        ("const f32 1;exit()", "bad number"),
        ("select f32 %3 %0 %0 guess", "unknown strategy"),
        ("reshape f32 %0", "needs a shape"),
        ("reshape f32[?,?] %0", "only one size"),
        ("broadcast f32[Q,4,6] %0", "sizes are known"),
        ("broadcast f32[N,4,5] %0", "cannot broadcast"),
        ("transpose f32 %0 0 1 1", "each axis once"),
        ("transpose f32 %0 1 0", "cannot transpose"),
        ("slice f32 %0 1 2 3", "runs out of"),
        ("slice f32 %0 1 1 3 -1", "runs out of"),
        ("slice f32 %0 1 0 0", "a count from 1"),
        ("slice f32 %0 3 0 1", "has no axis 3"),
        ("concat f32 %0 %0 -1", "bad axis"),
        ("gather f32 %0 %0", "an index is i32 or i64"),
        ("gather f32 %0 %1 1", "cannot index axis 1"),
        ("gather f32 %0 %1 3", "has no axis 3"),
        ("scatter f32 %0 %0 %1 add broadcast axis 1", "neither broadcast nor planned"),
        ("scatter f32 %0 %0 %1 none", "with the reduction none"),
        ("scatter i64 %1 %1 %1 add divide", "cannot divide i64"),
        ("scatter f32 %0 %0 %1 add reset add %0", "the reset must be"),
        ("scatter f32 %0 %0 %1 add plan %1 %1", "is i64, not i32"),
        ("reduce bool %3 mean", "cannot reduce"),
        ("dot f32 %0 %0", "cannot multiply"),
    ],
)
def test_a_malformed_instruction_is_refused_with_its_line(line, message):
    with pytest.raises(_native.ProgramError, match=f"bad program: line 6: .*{message}"):
        program_of(*START, line, "output %0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no 'output' line"),
        ("ortweld 1", "format version 1 is not this op's"),
        ("ortweld 3", "a newer ortweld may read it"),
        ("ortweld 2\n%1 = input f32", "expected '%0 ='"),
        ("ortweld 2\n%0 = sizes i64[N]\noutput %0", "has sizes and no elements"),
        ("ortweld 2\n%0 = input f32\noutput %0\noutput %0", "last line"),
        ("ortweld 2\n" + "".join(f"%{k} = input f32\n" for k in range(4097)), "more than 4096"),
        (" " * 300_000, "the limit is 262144"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_malformed_program_is_refused(text, message):
    with pytest.raises(_native.ProgramError, match=message):
        _native.Program.parse(text)
