"""The order in which workgroups take the tiles of causal attention.

The last rows see the most keys. They start first, so that short tiles fill the tail.
"""

from rocfuse.elements.index import Index
from rocfuse.lowering.emit.thread import Thread
from rocfuse.targets.products import Gpu
from rocfuse.types.extents.symbolic import symbols_in, typical

_TILES_FOR_EACH_UNIT = 4
"""The tiles per compute unit in a group of heads. With fewer, the last long tiles would lag."""


def causal_place(
    thread: Thread, tile: Index, heads: int, down: int, card: Gpu
) -> tuple[Index, Index]:
    """The head of a tile, and its place among the `down` tiles of that head.

    The GPU deals workgroups to its chiplets in turn. Heads go in groups of a multiple of that many,
    so that each stays on one chiplet, whose cache then serves only a few of them at a time.
    The heads that are left over go first, and are spread over the chiplets.
    """
    if card.chiplets == 1 or symbols_in(heads) or heads < card.chiplets:
        return tile % heads, down - 1 - tile // heads
    spare = heads % card.chiplets
    sizes = [n for n in range(card.chiplets, heads + 1, card.chiplets) if (heads - spare) % n == 0]
    enough = _TILES_FOR_EACH_UNIT * card.compute_units
    size = next((n for n in sizes if n * typical(down) >= enough), sizes[-1])

    late = (tile - spare * down).at_least(0)
    head, rank = late // (size * down) * size + late % size, late // size % down
    if spare:
        early = tile.at_most(spare * down - 1)
        is_late = (tile - spare * down + 1).at_least(0).at_most(1)
        head += early % spare + is_late
        rank += early // spare - is_late * (down - 1)
    return thread.narrowed(head, heads), down - 1 - thread.narrowed(rank, down)
