"""Reading back text that rocfuse printed in generic form, such as the kernels in a Program."""

from rocfuse import mlir
from rocfuse.dialects.syntax import limits
from rocfuse.dialects.syntax.text import Cursor, Malformed
from rocfuse.mlir import ir
from rocfuse.support.errors import Error


def parse_generic(text: str, context: ir.Context) -> ir.Module:
    """This is far quicker than `reader.parse`, since it only applies the limits."""
    data = text.encode(errors="replace")
    try:
        limits.check(Cursor(data.decode("latin-1")))
    except Malformed as problem:
        raise Error(problem.message) from None
    with mlir.native_errors():
        return ir.Module.parse(data, context)
