"""Generating only the code that the cache does not have."""

from collections.abc import Sequence

from rocfuse.lowering.codegen import pool
from rocfuse.lowering.codegen.jobs import Compiled, Job
from rocfuse.lowering.codegen.toolchain import toolchain_version
from rocfuse.storage import encoding
from rocfuse.storage.cache import Cache, key_of
from rocfuse.support.errors import Error
from rocfuse.support.progress import Progress, silent
from rocfuse.targets.architectures import architecture


def run_jobs(
    jobs: Sequence[Job], cache: Cache | None, progress: Progress = silent
) -> list[Compiled | Error]:
    """Run the jobs that the cache lacks. Each is stored when ready, so a compile can resume."""
    replies: dict[int, Compiled | Error] = {}
    keys = [] if cache is None else _keys(jobs)
    for number, key in enumerate(keys):
        if cache and (compiled := encoding.decode(Compiled, cache.read(key))):
            replies[number] = compiled
    missing = [number for number in range(len(jobs)) if number not in replies]

    def keep(position: int, reply: Compiled | Error) -> None:
        replies[missing[position]] = reply
        if cache and isinstance(reply, Compiled):
            cache.write(keys[missing[position]], encoding.encode(reply))
        progress("Generating code", len(replies), len(jobs))

    if missing:
        progress("Generating code", len(replies), len(jobs))
        pool.run_jobs([jobs[number] for number in missing], keep)
    return [replies[number] for number in range(len(jobs))]


def _keys(jobs: Sequence[Job]) -> list[str]:
    toolchains = {arch: toolchain_version(architecture(arch)) for arch in {j.arch for j in jobs}}
    return [key_of("kernel", job, toolchains[job.arch]) for job in jobs]
