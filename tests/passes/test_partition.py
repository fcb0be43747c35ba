"""Which kernels `partition` makes, and what is left in their key."""

from textwrap import dedent

from ir_evaluator import program_of

MESSAGES = program_of(
    *("input f32[N,C]", "input i64[E]", "input i64[E]", "input f32[W,1]"),
    *("gather f32 %0 %1", "mul f32 %4 %3", "scatter f32 %0 %5 %2 add", "output %6"),
)
SHAPES = [[10, 64], [30], [30], [30, 1]]


def kernels(program, shapes, **options):
    lines = program.show_kernels(shapes, **options).splitlines()
    return [line for line in lines if "kernel" in line]


def test_only_the_sizes_of_rows_are_fixed():
    assert MESSAGES.show_kernels(SHAPES) == dedent(
        """\
        t0: f32[N,64]
        t1: i64[W]
        t2: i64[W]
        t3: f32[W,1]
        t4: f32[N,64]
        kernel over W
          %0 = index i64[] t2
          %1 = index i64[] t1
          %2 = load f32[64] t0 at %1
          %3 = load f32[1] t3
          %4 = mul f32[64] %2 %3
          store %4 t4 at %0
        """
    )


def test_a_value_with_one_row_is_shared():
    assert "t3 shared" in MESSAGES.show_kernels([*SHAPES[:3], [1, 1]])


def test_without_fusion_each_instruction_is_a_kernel():
    expected = ["kernel over W", "flat kernel for t5", "kernel over W"]
    assert kernels(MESSAGES, SHAPES, fuses=False) == expected


def test_all_axes_before_a_reduction_are_positions():
    norm = program_of("input f32[B,T,8]", "reduce f32 %0 sum 2", "div f32 %0 %1", "output %2")
    assert kernels(norm, [[2, 5, 8]]) == ["kernel over B*T"]


def test_a_row_serves_all_positions_that_it_is_flattened_into():
    outer = program_of(
        *("input f32[P,1,8]", "input f32[P,5,1]", "mul f32 %0 %1", "reshape f32[?,8] %2"),
        *("input i64[E]", "input f32[N,8]", "scatter f32 %5 %3 %4 add", "output %6"),
    )
    text = outer.show_kernels([[3, 1, 8], [3, 5, 1], [15], [4, 8]])
    assert "kernel over 5*P" in text
    assert "t0 repeated" in text


def test_broadcasts_along_leading_axes_fix_no_size():
    program = program_of(
        *("input f32[B,T,64]", "input f32[B,1,64]", "input f32[T,64]", "add f32 %0 %1"),
        *("mul f32 %3 %2", "reduce f32 %4 sum 2", "output %5"),
    )
    text = program.show_kernels([[2, 5, 64], [2, 1, 64], [5, 64]])
    assert "kernel over B*T" in text
    assert "t1 repeated" in text
    assert "t2 cyclic" in text
    assert not program.is_compiled_for_each_size()


def test_results_with_rows_of_different_ranks_share_a_kernel():
    program = program_of(
        *("input f32[E,4,16]", "exp f32 %0", "reduce f32 %1 sum 2", "reduce f32 %2 max 1"),
        "output %1 %3",
    )
    assert kernels(program, [[9, 4, 16]]) == ["kernel over E"]


def test_distances_between_all_pairs_fix_neither_number_of_points():
    pairs = program_of(
        *("input f32[N,1,3]", "input f32[1,M,3]", "sub f32 %0 %1", "mul f32 %2 %2"),
        *("reduce f32 %3 sum 2", "output %4"),
    )
    shapes = [[5, 1, 3], [1, 7, 3]]
    assert kernels(pairs, shapes) == ["kernel over N", "kernel over M", "flat kernel for t2"]
    assert "t2: f32[N,M,1]" in pairs.show_kernels(shapes)


def test_a_table_and_an_index_that_are_computed_are_stored_first():
    program = program_of(
        *("input f32[N,8]", "input i64[E]", "exp f32 %0", "abs i64 %1", "gather f32 %2 %3"),
        "output %4",
    )
    expected = ["flat kernel for t3", "kernel over E", "kernel over N"]
    assert sorted(kernels(program, [[4, 8], [9]])) == expected


def test_a_scatter_that_is_gathered_by_its_own_index_stays_in_the_kernel():
    def centred(index):
        return program_of(
            *("input f32[E,8]", "input i64[E]", "input i64[E]", "input f32[N,8]"),
            *("scatter f32 %3 %0 %1 add", f"gather f32 %4 {index}", "sub f32 %0 %5", "output %6"),
        )

    shapes = [[9, 8], [9], [9], [4, 8]]
    assert len(kernels(centred("%1"), shapes)) == 1
    assert len(kernels(centred("%2"), shapes)) == 2


def test_work_on_stored_rows_joins_the_sum_over_their_groups():
    start = ("input f32[4*T,8]", "input f32[4*T,1]", "input i64[4*T]", "gather f32 %0 %2")
    rest = ("reshape f32[?,4,8] %4", "reduce f32 %5 sum 1", "output %6")
    shapes = [[12, 8], [12, 1], [12]]
    assert kernels(program_of(*start, "mul f32 %0 %1", *rest), shapes) == ["kernel over s2"]
    # The gather would have to be stored in the product's place.
    expected = ["kernel over 4*s2", "kernel over s2"]
    assert kernels(program_of(*start, "mul f32 %3 %1", *rest), shapes) == expected


def test_a_reshape_of_nothing_splits_no_operand():
    lines = ("input f32[N,0]", "input f32[N,1]", "input f32[T,0]", "exp f32 %1", "mul f32 %0 %3")
    program = program_of(*lines, "reshape f32[T,4,0] %4", "neg f32 %5", "output %6")
    assert "f32[T,4,1]" not in program.show_kernels([[4, 0], [4, 1], [1000, 0]], fuses=False)
