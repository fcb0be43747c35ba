class ProgramError(ValueError): ...

class Opcode:
    name: str
    arity: int
    gives_bool: bool
    cost: int
    onnx: str
    def accepts(self, type: str, /) -> bool: ...

class Input:
    name: str
    on_host: bool

SIGNATURES: dict[str, list[Input]]
OPCODES: list[Opcode]
PROGRAM_TYPES: dict[int, str]
DOMAIN: str
OPSET_VERSION: int
PROGRAM_VERSION: int
MAX_INSTRUCTIONS: int
MAX_INPUTS: int
MAX_OUTPUTS: int
MAX_REDUCTIONS: int
MAX_CHAIN_STEPS: int
MAX_SCATTER_RANK: int
MAX_PROGRAM_RANK: int
MAX_ROW_SIZE: int
MAX_MATRIX_SIZE: int
MAX_ROW_RANK: int
MAX_LOADS: int
MAX_SEGMENTS: int
MAX_SHAPE_INPUTS: int
CUDA_ARCHITECTURES: str
CUDA_VERSION: str
COMPILER: str

def validate_program(text: str | bytes, /) -> None: ...
def validate_node(
    op_type: str,
    attributes: dict[str, int | float | str | bytes | None],
    inputs: list[int | None],
    outputs: list[int],
    /,
) -> None: ...
def render_cuda(text: str, /) -> str: ...
def render_cuda_rows(text: str, planned: bool, /) -> list[str]: ...
