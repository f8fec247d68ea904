"""rocfuse as a library of MLIR passes. docs/guide/embedding.md describes all of this."""

from rocfuse.dialects.syntax import printer, reader
from rocfuse.frontends.host_ops import Pointwise
from rocfuse.mlir import ir, new_context, passmanager
from rocfuse.passes.assign_layouts import AssignLayouts
from rocfuse.passes.assign_perf_config import AssignPerfConfig
from rocfuse.passes.choose_recurrence import ChooseRecurrence
from rocfuse.passes.commit_state import CommitState
from rocfuse.passes.compile_kernels import CompileKernels
from rocfuse.passes.convert_pointwise import ConvertPointwise
from rocfuse.passes.convert_to_host import ConvertToHost
from rocfuse.passes.convert_to_rocdl import ConvertToGpu, ConvertToRocdl
from rocfuse.passes.convert_tosa import ConvertTosa
from rocfuse.passes.even_workgroups import EvenWorkgroups
from rocfuse.passes.expand import ExpandAttention, ExpandOnnx, ExpandQuantized
from rocfuse.passes.fuse import Fuse
from rocfuse.passes.guard_checks import GuardChecks
from rocfuse.passes.hip_fuse_rocmlir import HipFuseRocmlir
from rocfuse.passes.legalize_kernels import LegalizeKernels
from rocfuse.passes.merge_siblings import MergeSiblings
from rocfuse.passes.name_extents import NameExtents
from rocfuse.passes.narrow import Narrow
from rocfuse.passes.pack_weights import PackWeights
from rocfuse.passes.plan_buffers import PlanBuffers
from rocfuse.passes.record_faults import RecordFaults
from rocfuse.passes.simplify import Simplify
from rocfuse.passes.specialize_one_token import SpecializeOneToken
from rocfuse.passes.split_rows import SplitRows
from rocfuse.passes.update_in_place import UpdateInPlace
from rocfuse.support.errors import Error

__all__ = [
    "AssignLayouts",
    "AssignPerfConfig",
    "ChooseRecurrence",
    "CommitState",
    "CompileKernels",
    "ConvertPointwise",
    "ConvertToGpu",
    "ConvertToHost",
    "ConvertToRocdl",
    "ConvertTosa",
    "EvenWorkgroups",
    "ExpandAttention",
    "ExpandOnnx",
    "ExpandQuantized",
    "Fuse",
    "GuardChecks",
    "HipFuseRocmlir",
    "LegalizeKernels",
    "MergeSiblings",
    "NameExtents",
    "Narrow",
    "PackWeights",
    "PassManager",
    "PlanBuffers",
    "Pointwise",
    "RecordFaults",
    "Simplify",
    "SpecializeOneToken",
    "SplitRows",
    "UpdateInPlace",
    "ir",
    "parse",
    "to_text",
]

PassManager = passmanager.PassManager


def parse(
    source: str | bytes, context: ir.Context | None = None, *, filename: str = "<string>"
) -> ir.Module:
    """A verified module from text or bytecode. Unlike MLIR's parser, it reads `hip` syntax."""
    if not isinstance(source, str | bytes) or not isinstance(filename, str):
        raise Error("parse takes text or bytecode, and a string for a file name")
    if context is None:
        context = new_context()
    if not isinstance(context, ir.Context):
        raise Error("the context is not one of rocfuse.embedding.ir; exchange text instead")
    if not context.allow_unregistered_dialects:
        raise Error("parse needs context.allow_unregistered_dialects = True")
    return reader.parse(source, filename, context)


def to_text(module: ir.Module, *, generic: bool = False, locations: bool = False) -> str:
    """Print in `hip` syntax, or in the generic form that any build of MLIR reads."""
    if not isinstance(getattr(module, "operation", None), ir.Operation):
        raise Error("the module is not one of rocfuse.embedding.ir")
    return printer.print_module(module, generic=generic, debug_info=locations)
