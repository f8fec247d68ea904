"""A Program that is bound to fixed tensors, which are checked once and launched many times."""

from collections.abc import Callable

from rocfuse.runtime import torch_tensors
from rocfuse.runtime.arguments import RunArguments
from rocfuse.runtime.gpu.driver import DEFAULT_STREAM
from rocfuse.runtime.gpu.resources import Mark
from rocfuse.runtime.gpu.session import Session
from rocfuse.runtime.gpu.tensors import stream_handle


class BoundOnGpu:
    """It keeps its tensors and its Program alive."""

    def __init__(self, call: RunArguments, open_session: Callable[[int], Session]) -> None:
        """`open_session` loads the Program if need be, given the stream that asks for it."""
        self._call, self._open_session = call, open_session
        self._done: Mark | None = None
        self._bind(DEFAULT_STREAM)

    def _bind(self, stream: int) -> None:
        session, call = self._open_session(stream), self._call
        binding, owners = session.binder.bind(call, stream)
        memory = torch_tensors.storages((call.device_inputs | call.device_outputs).values())
        self._bound = session, binding, [*owners, *memory]

    def launch(self, stream: object = None) -> None:
        """Queues a run on what the inputs hold when `stream` reaches it."""
        handle = stream_handle(stream)
        if self._bound[0].is_closed:
            self._bind(handle)
        session, binding, owners = self._bound
        if session.state is not None:
            session.step(session.state, self._call, binding, owners, handle)
        elif session.replay(binding, owners, handle) is None:
            session.interpret(self._call, binding, owners, handle)
        self._done = session.last_run

    def wait(self) -> None:
        """Waits for its last launch, but not for later runs. Raises if a run met bad data."""
        if self._done is not None:
            self._bound[0].wait_for(self._done)


class BoundOnHost:
    """Host arrays are copied at each launch, which costs more than checking them again."""

    def __init__(self, run: Callable[..., object]) -> None:
        self._run = run

    def launch(self, stream: object = None) -> None:
        """Runs on what the inputs hold now."""
        self._run(stream=stream)

    def wait(self) -> None:
        """A launch has waited already."""
