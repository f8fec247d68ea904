"""`rocfuse.tune`: the build and measure steps, apart or together."""

import functools
import os
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from rocfuse.runtime.format.manifest import Manifest
from rocfuse.runtime.gpu.devices import driver_name
from rocfuse.runtime.program import Program
from rocfuse.storage.database import Database
from rocfuse.storage.records import Key, Origin
from rocfuse.storage.sqlite_file import Inaccessible
from rocfuse.support import files
from rocfuse.support.errors import Error
from rocfuse.support.progress import Progress, silent
from rocfuse.support.version import generator_version
from rocfuse.targets.architectures import architecture
from rocfuse.targets.products import typical_gpu
from rocfuse.tuning import bundle
from rocfuse.tuning.arguments import (
    compiled_model,
    file_named_by,
    is_model,
    manifest_of,
    refuse,
    require_types,
)
from rocfuse.tuning.candidates import Candidate, Search, Subject, quota
from rocfuse.tuning.examiner import SIMULATOR, Examiner
from rocfuse.tuning.fusion import choose_fusion
from rocfuse.tuning.measure import Session
from rocfuse.tuning.pacing import Pace

PathLike = str | os.PathLike[str]
Report = dict[str, Any]


@files.guarding()
def tune(
    source: object,
    arch: str | None = None,
    space: str | None = None,
    *,
    budget: float | None = None,
    device: str | None = None,
    executor: Executor | None = None,
    prepare: PathLike | None = None,
    database: PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Report:
    """Find the fastest right config of each kernel, for later compiles to use.

    Given a model and a GPU, it also finds whether `fusion="persistent"` is faster.

    Args:
        source: a model as for `compile`, a Program or its file, or a bundle from `prepare`.
        arch: a model's target.
        space: `quick`, `full` or `exhaustive`. By default `quick`, or all that a bundle holds.
        budget: seconds after which no new candidate is tried.
        device: `hip` or `cuda` to measure, or `sim` to model. By default the GPU, if there is one.
        executor: what builds the candidates. By default, this machine's cores.
        prepare: only build, and write the candidates to this file.
        database: the file for the results, in place of the one that compiles read.
        progress: called with what is being done, the kernels that are done, and their number.
        options: other arguments of `compile`, for a model.
    """
    require_types(space, budget, executor, progress, prepare=prepare, database=database)
    pace, path = Pace(budget, progress), file_named_by(source)
    if path is not None and bundle.FORMAT.recognizes(path):
        refuse("a bundle", arch=arch, executor=executor, prepare=prepare, **options)
        if device == "sim":
            raise Error("a bundle is measured on a GPU; to model, tune the model or its Program")
        prepared = bundle.Bundle(path)
        return _into(database, lambda opened: _measure(prepared, space, device, opened, pace))
    if prepare is not None:
        refuse("preparing, which runs nothing", device=device, database=database)
        manifest = manifest_of(source, path, arch, options)
        with files.guarding(source.sources if isinstance(source, Program) else ()):
            return _prepare(manifest, space or "quick", executor, Path(prepare), pace)
    compiled = functools.cache(lambda: manifest_of(source, path, arch, options))

    def compiled_as(fusion: str) -> Program:
        return compiled_model(source, arch, options | {"fusion": fusion})

    def both_steps(opened: Database) -> Report:
        is_open = is_model(source, path) and options.get("fusion") is None
        how = space or "quick", executor, device, opened, pace
        return _build_and_measure(compiled(), *how, compiled_as if is_open else None)

    return _into(database, both_steps)


def _prepare(
    manifest: Manifest, space: str, executor: Executor | None, path: Path, pace: Pace
) -> Report:
    from rocfuse.tuning.build import Builder
    from rocfuse.tuning.subjects import subjects_of

    subjects = subjects_of(manifest)
    pace.kernels = len(subjects)
    with _builders(executor) as executor, pace:
        builder = Builder(typical_gpu(manifest.arch), space, executor)

        def search(subject: Subject) -> Search:
            return builder.start(subject, _winner_in(manifest, subject))

        def searches() -> Iterator[Search]:
            """Start all searches at once to keep a cluster busy, but only once the file is open."""
            yield from [pace.started(subject, search) for subject in subjects]

        built = ((search.subject, pace.candidates(search)) for search in searches())
        index = bundle.write(path, manifest.arch, generator_version(), built)
    counts = {subject.name: {"candidates": n} for subject, n in zip(subjects, index.candidates)}
    return {"arch": manifest.arch, "complete": not pace.ran_out, "kernels": counts}


def _measure(
    prepared: bundle.Bundle, space: str | None, device: str | None, database: Database, pace: Pace
) -> Report:
    index = prepared.index
    pace.kernels = len(index.candidates)
    with closing(Examiner(driver_name(index.arch, device), index.arch)) as examiner, pace:
        session = _session(database, examiner, index.arch, index.generator)

        def search(number: int) -> Search:
            subject, candidates = prepared.read(number)
            known = session.known(subject)
            wanted = candidates if space is None else candidates[: quota(space, subject)]
            return Search(subject, deque(_ready(x) for x in wanted if x.config not in known))

        return _run(session, lambda: map(search, range(pace.kernels)), pace)


def _build_and_measure(
    manifest: Manifest,
    space: str,
    executor: Executor | None,
    device: str | None,
    database: Database,
    pace: Pace,
    compiled_as: Callable[[str], Program] | None,
) -> Report:
    """With `compiled_as`, a GPU also times the whole model, as a graph and as one launch."""
    from rocfuse.tuning.build import Builder
    from rocfuse.tuning.subjects import subjects_of

    arch, subjects = manifest.arch, subjects_of(manifest)
    with ExitStack() as stack:
        examiner = stack.enter_context(closing(_examiner(arch, device)))
        session = _session(database, examiner, arch, generator_version())
        card = replace(typical_gpu(arch), compute_units=session.card.compute_units)
        executor = stack.enter_context(_builders(executor))
        builder = Builder(card, space, executor, is_modelled=examiner.name == SIMULATOR)
        stack.enter_context(pace).kernels = len(subjects)

        def search(subject: Subject) -> Search:
            winners = [*_winner_in(manifest, subject), *session.winners(subject)]
            return builder.start(subject, winners, session.known(subject))

        report = _run(session, lambda: (pace.started(x, search) for x in subjects), pace)
        if compiled_as and examiner.name != SIMULATOR and not pace.ran_out:
            try:
                if fusion := choose_fusion(compiled_as, session):
                    report["fusion"] = fusion
            except Error as problem:
                warnings.warn(f"the fusion is not tuned: {problem.message}", stacklevel=1)
        return report


def _winner_in(manifest: Manifest, subject: Subject) -> list[str]:
    """The config that the Program has for the kernel, if that is from the database."""
    note = manifest.explanation.get("kernels", {}).get(subject.name, {})
    is_tuned = note.get("config_origin") in get_args(Origin)
    return [manifest.kernels[subject.name].perf_config] if is_tuned else []


def _examiner(arch: str, device: str | None) -> Examiner:
    try:
        return Examiner(device if device == "sim" else driver_name(arch, device), arch)
    except Error as problem:
        if device is not None:
            raise
        warnings.warn(f"entries will be modelled, not measured: {problem.message}", stacklevel=1)
        return Examiner("sim", arch)


def _session(database: Database, examiner: Examiner, arch: str, generator: str) -> Session:
    """Open a session. With no GPU present, it is for the card that compiles already look up."""
    wave_size = architecture(arch).wave_size
    known = examiner.compute_units or database.card_in_use(arch, wave_size)
    units = known or typical_gpu(arch).compute_units
    return Session(database, examiner, Key("", arch, units, wave_size, generator))


def _run(session: Session, searches: Callable[[], Iterable[Search]], pace: Pace) -> Report:
    kernels = session.run(searches, pace)
    return {
        "arch": session.card.arch,
        "complete": not pace.ran_out,
        "kernels": kernels,
        "device": session.examiner.name,
        "compute_units": session.card.compute_units,
        "database": str(session.database.path),
    }


def _into(path: PathLike | None, search: Callable[[Database], Report]) -> Report:
    """Search into the database, or into a copy if the default one is or becomes unwritable."""
    try:
        with Database(path, writable=True) as database:
            return search(database)
    except Inaccessible as problem:
        if path is not None:
            raise
        try:
            spare = Path(tempfile.mkdtemp(prefix="rocfuse-tuning-")) / "tuning.db"
        except OSError:
            raise problem from None
        advice = f"The results go to {spare}, for `rocfuse db merge`."
        warnings.warn(f"{problem.where}: {problem.message}. {advice}", stacklevel=1)
    with Database(spare, writable=True) as database:
        with suppress(Inaccessible), Database() as usual:
            database.merge(usual)
        return search(database)


@contextmanager
def _builders(executor: Executor | None) -> Iterator[Executor]:
    """Use the executor, or else threads, which hand their work to code generation processes."""
    if executor is not None:
        yield executor
        return
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        yield threads


def _ready(candidate: Candidate) -> Future[Candidate]:
    future = Future[Candidate]()
    future.set_result(candidate)
    return future
