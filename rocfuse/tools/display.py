"""Tables and quantities for the terminal."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeVar

from rocfuse.support.progress import Progress, logged

if TYPE_CHECKING:
    import rich.progress

    from rocfuse.runtime.format.manifest import Manifest

T = TypeVar("T")

_WIDTH_OF_A_FILE = 10_000
"""Rows that go to a file or a pipe are not folded, so that they can be searched."""


def printable(text: str) -> str:
    """Escape the characters of a model's name that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with `>` is of a column aligned to the right. Cells are plain text."""
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in columns:
        name = heading.removeprefix(">")
        table.add_column(name, justify="left" if name == heading else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_FILE
    # Captured, because rich would end the process in its own way on a closed pipe.
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def with_progress(items: Iterable[T], total: int, activity: str) -> Iterable[T]:
    """Show a bar that fills as `items` are taken, if standard error is a terminal."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, activity, total, console=Console(stderr=True), transient=True)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show a line on a terminal from the first report until the block ends.

    If standard error is a file or a pipe, long work adds a line to it now and then.
    """
    if not sys.stderr.isatty():
        yield logged(lambda line: print(f"rocfuse: {line}", file=sys.stderr, flush=True))
        return
    bar: rich.progress.Progress | None = None
    with ExitStack() as shown:

        def show(activity: str, done: int, total: int) -> None:
            nonlocal bar
            if bar is None:
                bar = shown.enter_context(_new_bar())
            count = f"{done}/{total}" if total else ""
            bar.update(
                bar.task_ids[0], description=activity, completed=done, total=total or 1, count=count
            )
            bar.refresh()

        yield show


def _new_bar() -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    # With no thread to refresh it, which would keep this process from forking.
    columns = "{task.description:16}", BarColumn(), "{task.fields[count]}"
    console = Console(stderr=True)
    bar = Progress(
        *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False
    )
    bar.add_task("", count="")
    return bar


def size(count: int) -> str:
    """Spell a number of bytes in the largest binary unit that leaves a whole part."""
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count} B"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("ch") else "s"
    return f"{count} {noun}{ending}"


def bytes_moved(manifest: "Manifest") -> int:
    return sum(launch.bytes_read + launch.bytes_written for launch in manifest.launches)
