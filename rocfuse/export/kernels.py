"""The kernels that a model launches: their table, and their code as arrays in a file apart."""

from collections.abc import Iterator

import numpy as np

from rocfuse.export.buffers import WORD_BYTES
from rocfuse.export.text import MOST_STRING_BYTES, braces, comment, numbers, string
from rocfuse.runtime.format.manifest import Launch, Manifest
from rocfuse.runtime.format.template import LaunchForm
from rocfuse.support.errors import Error

_WORDS_IN_A_LINE = 5


class Kernels:
    def __init__(self, manifest: Manifest, name: str) -> None:
        self._manifest, self._name = manifest, name
        self._numbers: dict[str, int] = {}
        self._most_lds_bytes: dict[str, int] = {}
        self._images: dict[bytes, str] = {}

    def number(self, launch: Launch | LaunchForm, block: int, buffers: int) -> int:
        """This checks what the symbols' values cannot change, and rocfuse.c checks the rest."""
        name = launch.kernel
        declared = self._manifest.kernels[name].declaration
        if declared and (declared.block not in (None, block) or len(declared.sizes) > buffers):
            raise Error(f"invalid program: a launch does not fit its kernel {name!r}")
        if len(name.encode()) > MOST_STRING_BYTES:
            raise Error(f"cannot export a kernel whose name has over {MOST_STRING_BYTES} bytes")
        most = self._most_lds_bytes.get(name, 0)
        self._most_lds_bytes[name] = max(most, launch.dynamic_lds_bytes)
        return self._numbers.setdefault(name, len(self._numbers))

    def rows(self) -> Iterator[str]:
        for name, number in self._numbers.items():
            kernel = self._manifest.kernels[name]
            declared = kernel.declaration
            sizes = declared.sizes if declared else ()
            row = braces(
                string(name),
                self._image(kernel.binary),
                self._image(kernel.cubin) if kernel.cubin else "NULL",
                self._most_lds_bytes[name],
                (declared and declared.grid) or 0,
                numbers(size.bytes for size in sizes),
                numbers(int(size.is_bound) for size in sizes),
            )
            yield f"{row} {comment(str(number))}"

    def declarations(self) -> Iterator[str]:
        return (f"extern const uint64_t {array}[];" for array in self._images.values())

    def definitions(self) -> Iterator[str]:
        """Words compile far faster than bytes do. PTX needs the zero that follows it."""
        for image, array in self._images.items():
            padded = image + bytes(WORD_BYTES - len(image) % WORD_BYTES)
            words = [f"{x:#x}," for x in np.frombuffer(padded, "<u8").tolist()]
            starts = range(0, len(words), _WORDS_IN_A_LINE)
            lines = "\n".join("".join(words[at : at + _WORDS_IN_A_LINE]) for at in starts)
            yield f"const uint64_t {array}[] = {{\n{lines}\n}};\n"

    def _image(self, image: bytes) -> str:
        return self._images.setdefault(image, f"{self._name}_code_{len(self._images)}")
