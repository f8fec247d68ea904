"""`rocfuse-opt`: read a module, run passes on it and print it, as `mlir-opt` does."""

import sys
from collections.abc import Sequence

from rocfuse.tools.entry import exit_status


def main(argv: Sequence[str] | None = None) -> int:
    def job() -> int:
        from rocfuse import mlir
        from rocfuse.tools import opt_job

        if argv is None:  # the process is ours
            mlir.forgo_op_classes()
        return opt_job.run(sys.argv[1:] if argv is None else argv)

    return exit_status("rocfuse-opt", job)


if __name__ == "__main__":
    sys.exit(main())
