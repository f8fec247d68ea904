"""One launch walks the whole sequence, in both directions, with the weights in registers."""

from collections.abc import Sequence

from rocfuse.elements.index import ZERO, Index, constant
from rocfuse.elements.value import Value
from rocfuse.lowering.emit.evaluator import Point
from rocfuse.lowering.emit.kernel import Kernel, Workspace
from rocfuse.lowering.emit.schedule import Schedule
from rocfuse.lowering.families.recurrence.cell import CANDIDATE, RESET, UPDATE, Cell, States, Sums
from rocfuse.lowering.families.recurrence.division import Partition, unsupported
from rocfuse.lowering.families.recurrence.exchange import Exchange, flags_needed
from rocfuse.lowering.families.recurrence.results import Results
from rocfuse.lowering.families.recurrence.worker import Worker, at_step
from rocfuse.support.errors import Error


class SingleLaunch(Schedule):
    def __init__(self, results: Results, partition: Partition) -> None:
        if reason := unsupported(results.space) or partition.misfit():
            raise Error(f"the recurrence cannot be one launch: {reason}")
        self.results, self.partition = results, partition
        self.formulas, self.threads = results.formulas, partition.threads
        self.workspace = Workspace(flags=flags_needed(partition))
        self.cooperative = partition.members > 1

    def emit(self, kernel: Kernel) -> None:
        partition, thread = self.partition, kernel.thread
        with thread.tiles(partition.workgroups) as workgroup:
            walk = _Walk(kernel, partition, Worker(kernel, partition, self.results, workgroup))
            with thread.repeat(partition.turns) as turn:
                walk.run(turn)
            walk.exchange.finish()


class _Walk:
    def __init__(self, kernel: Kernel, partition: Partition, worker: Worker) -> None:
        self.partition, self.worker, self.space = partition, worker, partition.space
        self.exchange = Exchange(kernel, partition, worker)
        self.gates: list[Sequence[int]] = [range(self.space.gate.extent)]
        """The gates that each of a step's matmuls computes."""
        if self.space.resets_first:
            self.gates = [(UPDATE, RESET), (CANDIDATE,)]
        chunks = [constant(chunk) for chunk in range(partition.chunks)]
        self.weights = [{c: worker.weights(c, gates) for c in chunks} for gates in self.gates]

    def run(self, turn: Index) -> None:
        """A team takes its tiles of the batch in turns, and numbers its exchanges throughout."""
        worker, names, steps = self.worker, self.space.states, self.space.time.extent
        start = worker.point(turn * self.partition.teams + worker.team % self.partition.teams)

        def at(step: Index) -> Point:
            return at_step(worker.thread, self.space, start, step)

        def body(step: Index, carried: list[Value]) -> list[Value]:
            states, projected = dict(zip(names, carried)), carried[len(names) :]
            point, following = at(step), at((step + 1).at_most(steps - 1))
            number = (turn * steps + step) * self.space.products
            self.exchange.send(number, states["h"])
            worker.prefetch(following)
            after = self._advance(worker.cell(point, projected), number, states)
            worker.results.store(worker.evaluator, {0: after["h"]}, point, worker.is_owner)
            return [*(after[name] for name in names), *worker.projected(following)]

        first = [*worker.initial_states(start).values(), *worker.projected(at(ZERO))]
        finals = worker.thread.loop(steps, first, body)[: len(names)]
        worker.results.store(worker.evaluator, dict(enumerate(finals, 1)), start, worker.is_owner)

    def _advance(self, cell: Cell, number: Index, states: States) -> States:
        sums = self._product(0, number)
        if self.space.resets_first:
            self.exchange.send(number + 1, cell.reset(sums, states["h"]))
            sums = {**sums, **self._product(1, number + 1)}
        return cell.advance(sums, states)

    def _product(self, which: int, number: Index) -> Sums:
        self.exchange.receive(number)
        partials = self.worker.zeros(self.gates[which])
        for chunk, weights in self.weights[which].items():
            partials = self.worker.accumulate(
                partials, weights, self.exchange.states(number, chunk)
            )
        return self.worker.sums(partials, self.gates[which])
