"""A compiled model: running it, saving it and loading it."""

import os
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from rocfuse.runtime import arguments
from rocfuse.runtime.arguments import Tensors
from rocfuse.runtime.bound import BoundOnGpu, BoundOnHost
from rocfuse.runtime.dlpack import device_of
from rocfuse.runtime.faults import first_fault
from rocfuse.runtime.format import archive, packing
from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.format.validation import validate
from rocfuse.runtime.gpu.devices import driver_name, open_driver
from rocfuse.runtime.gpu.driver import Driver
from rocfuse.runtime.gpu.launcher import Borrowed
from rocfuse.runtime.gpu.mapped import MappedArray
from rocfuse.runtime.gpu.session import Session
from rocfuse.runtime.gpu.tensors import download, stream_handle
from rocfuse.runtime.report import report
from rocfuse.runtime.shapes.planner import Planner
from rocfuse.runtime.sharing import common_weights
from rocfuse.runtime.state import State, turn_of
from rocfuse.runtime.weights import Owned, Weights, read_weights
from rocfuse.support import files
from rocfuse.support.errors import Error, memory_errors
from rocfuse.support.imports import require_mlir
from rocfuse.types.datatypes import Array, TensorType
from rocfuse.types.seeds import without_seed

if TYPE_CHECKING:
    from rocfuse.checking.simulator.program import SimulatedProgram


class Program:
    """Kernels, the launches that join them, and weights.

    `parameters` are the model's named weights, or None until `bind` supplies them. `literals`
    are constants of the compiled graph. A Program never changes, so it copies what is not `Owned`.
    """

    @memory_errors()
    def __init__(
        self,
        manifest: Manifest,
        parameters: Weights | None,
        literals: Mapping[str, Array],
    ) -> None:
        literal_types = {name: TensorType.of(array) for name, array in literals.items()}
        validate(manifest, literal_types)
        self.manifest = manifest
        self._literals = Owned(read_weights(literals, literal_types))
        self._parameters: dict[str, Array] | None = None if manifest.parameters else {}
        if parameters is not None:
            self._parameters = read_weights(parameters, manifest.parameters, manifest.baked)
        self.sources = files.protected()
        """The files that it was made from, which `save` will not replace. This is not public."""
        self.planner = Planner(manifest)
        self._inputs, self._outputs = self.planner.inputs, self.planner.outputs
        self._state = State(self.planner) if manifest.state else None
        self._lender: tuple[Program, dict[str, str]] | None = None
        """A Program that it shares with, and that one's names for the weights in common."""
        self._sessions: dict[int | None, Session] = {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<rocfuse.Program for {self.manifest.arch}, {len(self.manifest.launches)} launches>"

    def __enter__(self) -> "Program":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def inputs(self) -> dict[str, TensorType]:
        return without_seed(self._inputs)

    @property
    def outputs(self) -> dict[str, TensorType]:
        return dict(self._outputs)

    @property
    def symbols(self) -> dict[str, tuple[int, int, int]]:
        """The least, typical and greatest value of each, as `compile` takes them."""
        return {name: (x.least, x.typical, x.most) for name, x in self.planner.symbols.items()}

    @property
    def state(self) -> State:
        """The inputs that take their values from the last run."""
        if self._state is None:
            raise Error("the program has no state; compile it with state={OUTPUT: INPUT}")
        return self._state

    def run(
        self,
        inputs: Tensors,
        device: str | None = None,
        *,
        stream: object = None,
        outputs: Tensors | None = None,
        seed: object = None,
    ) -> list[Any]:
        """Runs the model on "hip", "cuda" or "sim"; by default, on the architecture's GPU.

        Host inputs give NumPy arrays. If any tensor is on a GPU, the run is queued on `stream`
        and gives DLPack device arrays. Results go into `outputs` if that is given.

        Random ops give the same numbers for the same `seed`, and fresh ones without it. It is an
        integer, or an int64 scalar tensor, which a captured run needs on the GPU.

        Bad data, such as an index out of range, raises an Error: from this call if it waits for
        the GPU, and otherwise from the next call that waits or that finds it recorded.
        """
        try:
            call = arguments.RunArguments(self._inputs, self._outputs, inputs, outputs, seed)
            return self._run(call, device, stream)
        except Error:
            # Only a run whose shapes disagree pays for asking whether its inputs broadcast.
            fetch = None if device == "sim" else partial(self._download, device, stream)
            if (repeated := self.planner.broadcast(inputs, fetch)) is None:
                raise
        call = arguments.RunArguments(self._inputs, self._outputs, repeated, outputs, seed)
        if call.gpu is None:  # the results stay on the GPU even if its only tensor was repeated
            call.gpu = arguments.gpu_holding(arguments.by_name(inputs, self.inputs, "input"))
        return self._run(call, device, stream)

    def bind_tensors(
        self, inputs: Tensors, outputs: Tensors, device: str | None = None, *, seed: object = None
    ) -> BoundOnGpu | BoundOnHost:
        """Checks the tensors once. The result's `launch(stream=None)` runs the model on them."""
        inputs = arguments.by_name(inputs, self.inputs, "input")
        outputs = arguments.by_name(outputs, self._outputs, "output")
        call = arguments.RunArguments(self._inputs, self._outputs, inputs, outputs, seed)
        if device == "sim" or call.host_inputs or call.host_outputs:
            return BoundOnHost(partial(self.run, inputs, device, outputs=outputs, seed=seed))
        return BoundOnGpu(call, partial(self._session, device, call.gpu))

    def mailbox(self, array: Array, device: str | None) -> tuple[Array, Any]:
        """A copy for the host to use, and a tensor on its memory for runs. This is not public."""
        if device == "sim":
            return (copy := array.copy()), copy
        tensor = MappedArray(self._session(device, None, stream_handle(None)).driver, array)
        return tensor.host, tensor

    def _download(self, device: str | None, stream: object, tensor: Any, what: str) -> Array:
        handle, (_, gpu) = stream_handle(stream), device_of(tensor, what)
        return download(tensor, what, self._session(device, gpu, handle).driver, handle)

    def _run(self, call: arguments.RunArguments, device: str | None, stream: object) -> list[Any]:
        if device == "sim":
            if stream is not None or call.gpu is not None:
                raise Error('the "sim" device takes tensors in host memory, and no stream')
            return self._simulate(call)
        handle = stream_handle(stream)
        return self._session(device, call.gpu, handle).run(call, handle)

    def wait(self) -> None:
        """Waits for each GPU that the Program is loaded on, and raises if a run met bad data."""
        with self._lock:
            for session in dict.fromkeys(self._sessions.values()):
                session.wait()

    def bind(self, weights: Weights) -> "Program":
        """The same kernels with other weights: a mapping, or a .safetensors or .npz file."""
        with files.guarding(self.sources):
            return Program(self.manifest, weights, self._literals)

    def share(self, other: "Program") -> None:
        """Use `other`'s state, and its copy on the GPU of each weight that both pack alike."""
        if not isinstance(other, Program) or other.manifest.arch != self.manifest.arch:
            raise Error(f"a program can share only with another one for {self.manifest.arch}")
        lender = other
        while lender is not self and lender._lender is not None:
            lender = lender._lender[0]
        with self._lock:
            if lender is self or self._sessions:
                raise Error("a program must share before it runs on a GPU, and not with itself")
            if self._state is not None and other._state is not None:
                other._state.require_fit(self.planner)
            ours, theirs = (x._bound_parameters() | x._literals for x in (self, other))
            self._lender = other, common_weights(self.manifest, ours, other.manifest, theirs)
            self._state = self._state and (other._state or self._state)

    @memory_errors()
    def save(self, path: str | os.PathLike[str], weights: bool = True) -> None:
        """Writes a .rocfuse file. With `weights=False`, whoever loads it supplies them."""
        with files.guarding(self.sources):
            archive.write(files.as_path(path), self.contents(weights))

    def contents(self, weights: bool = True) -> archive.Contents:
        """What `save` writes. This is not public."""
        parameters = self._bound_parameters() if weights else None
        return archive.Contents(self.manifest, parameters, self._literals)

    def code_object(self, kernel_name: str) -> bytes:
        """A kernel's AMDGPU ELF code object, or its PTX."""
        kernels = self.manifest.kernels
        if not isinstance(kernel_name, str) or kernel_name not in kernels:
            raise Error(f"no kernel {kernel_name!r} (the kernels: {arguments.listed(kernels)})")
        return kernels[kernel_name].binary

    @memory_errors()
    def weight(self, buffer_name: str) -> Array:
        """The contents of a weight buffer, packed as the kernels read it."""
        names = self.manifest.types("weight")
        if not isinstance(buffer_name, str) or buffer_name not in names:
            known = arguments.listed(names)
            raise Error(f"no weight buffer {buffer_name!r} (the weight buffers: {known})")
        return dict(self._packed([buffer_name]))[buffer_name].copy()

    def report(self) -> dict[str, Any]:
        """Buffers, launches, kernels and the compiler's decisions, as JSON data."""
        return report(self.manifest, self.manifest.template, self.planner.typical.dispatches)

    def close(self) -> None:
        """Frees the GPU's copy of the Program. Results stay valid; a later run uploads again."""
        with ExitStack() as closing:
            with self._lock:
                sessions = dict.fromkeys(self._sessions.values())
                self._sessions.clear()
            for session in sessions:
                closing.callback(session.close)
                if self._state is not None:
                    closing.callback(self._state.leave, session)

    def _bound_parameters(self) -> dict[str, Array]:
        if self._parameters is None:
            raise Error(
                "the program was saved without its weights; "
                "supply them with load(path, weights=...) or bind(...)"
            )
        return self._parameters

    def _packed(self, names: Collection[str]) -> Iterator[tuple[str, Array]]:
        return packing.pack(self.manifest.packing, self._bound_parameters() | self._literals, names)

    def _session(self, device: str | None, gpu: int | None, stream: int) -> Session:
        """The Program as loaded on one GPU. None is the one that was current at first use."""
        name = driver_name(self.manifest.arch, device)
        if (session := self._sessions.get(gpu)) is not None:
            return session
        with self._lock:
            if gpu not in self._sessions:
                self._bound_parameters()  # the lack of weights is reported before that of a GPU
                driver = open_driver(name, gpu)
                number = driver.device[1]
                if number not in self._sessions:
                    self._sessions[number] = self._load(driver, device, stream)
                self._sessions[gpu] = self._sessions[number]
            return self._sessions[gpu]

    @memory_errors()
    def _load(self, driver: Driver, device: str | None, stream: int) -> Session:
        borrowed = Borrowed({}, ())
        if self._lender is not None:
            lender, names = self._lender
            borrowed = lender._session(device, driver.device[1], stream).launcher.lend(names)
        own = [name for name in self.manifest.types("weight") if name not in borrowed.addresses]
        weights = self._packed(own)
        return Session(driver, self.manifest, self.planner, weights, stream, self._state, borrowed)

    @memory_errors()
    def _simulate(self, call: arguments.RunArguments) -> list[Any]:
        arrays = dict(self._packed(self.manifest.types("weight")))
        arrays |= {name: packing.contiguous(array) for name, array in call.host_inputs.items()}
        words = {n: np.zeros(x.shape, np.int64) for n, x in self.manifest.types("faults").items()}
        shapes = call.shapes({})
        with turn_of(self._state, self.planner, None, shapes) as (values, places), self._lock:
            arrays |= {**words, **places}
            results = call.deliver(self._simulator.run(arrays, shapes=shapes, values=values))
            if (fault := first_fault(self.manifest, words)) is not None:
                raise fault
        return results

    @cached_property
    def _simulator(self) -> "SimulatedProgram":
        require_mlir('the "sim" device')
        from rocfuse.checking.simulator.program import SimulatedProgram

        return SimulatedProgram(self.manifest, self.planner)


@files.guarding()
def load(path: str | os.PathLike[str], weights: Weights | None = None) -> Program:
    """Reads a .rocfuse file. `weights` takes the place of any that the file holds."""
    contents = archive.read(path, with_parameters=weights is None)
    parameters = contents.parameters if weights is None else weights
    return Program(contents.manifest, parameters, contents.literals)
