"""One record for each card. These figures steer tile sizes and the cost model, never results."""

from dataclasses import dataclass

from rocfuse.targets.architectures import architecture


@dataclass(frozen=True)
class Gpu:
    """Peak figures from the makers' data sheets. Launch costs are assumed where marked."""

    name: str
    arch: str
    compute_units: int
    memory_gb_per_s: float
    matrix_tflops: float
    """The dense f16 rate. On RDNA2 it is the rate of `dot2`, which is twice that of FMAs."""
    vector_tflops: float
    """The rate of f32 FMAs, without dual issue."""
    cache_mib: float
    """The size of the last-level cache."""
    launch_us: float
    chiplets: int = 1
    """The number of XCDs. Each has its own L2, and workgroups are dealt to them in turn."""

    @property
    def processors(self) -> int:
        """How many places take workgroups: CUs, RDNA's pairs of them, or SMs."""
        return self.compute_units // architecture(self.arch).compute_units_in_a_pool

    @property
    def dependable_share(self) -> float:
        """The share of its CUs to count on. AMD has smaller cards of most architectures."""
        return 0.75 if architecture(self.arch).is_amd else 1


PRODUCTS = (
    Gpu("Instinct MI210", "gfx90a", 104, 1600, 181, 22.6, 8, 3.7),
    Gpu("Instinct MI300X", "gfx942", 304, 5300, 1307, 81.7, 256, 3.0, 8),  # assumed
    Gpu("Instinct MI355X", "gfx950", 256, 8000, 2500, 78.6, 256, 3.0, 8),  # assumed
    Gpu("Radeon RX 6800 XT", "gfx1030", 72, 512, 41.5, 20.7, 128, 2.8),  # assumed
    Gpu("Radeon RX 6700 XT", "gfx1031", 40, 384, 26.4, 13.2, 96, 2.8),  # assumed
    Gpu("Radeon RX 6600", "gfx1032", 28, 224, 17.9, 8.9, 32, 2.8),  # assumed
    Gpu("Steam Deck", "gfx1033", 8, 88, 3.2, 1.6, 1, 1.8),  # assumed
    Gpu("Radeon RX 6500 XT", "gfx1034", 16, 144, 11.5, 5.8, 16, 2.8),  # assumed
    Gpu("Radeon 680M", "gfx1035", 12, 77, 6.8, 3.4, 2, 1.8),  # assumed
    Gpu("Ryzen 7000 graphics", "gfx1036", 2, 83, 1.1, 0.56, 0.25, 1.8),  # assumed
    Gpu("Radeon RX 7900 XTX", "gfx1100", 96, 960, 123, 30.7, 96, 2.8),
    Gpu("Radeon RX 7800 XT", "gfx1101", 60, 624, 74.6, 18.7, 64, 2.8),  # assumed
    Gpu("Radeon RX 7600", "gfx1102", 32, 288, 43.5, 10.9, 32, 2.8),  # assumed
    Gpu("Radeon 780M", "gfx1103", 12, 90, 16.6, 4.1, 2, 1.8),  # assumed
    Gpu("Radeon 890M", "gfx1150", 16, 120, 23.8, 5.9, 2, 1.8),  # assumed
    Gpu("Radeon 8060S", "gfx1151", 40, 256, 59.4, 14.8, 32, 1.8),
    Gpu("Radeon 860M", "gfx1152", 8, 120, 12.3, 3.1, 1, 1.8),  # assumed
    Gpu("Radeon 820M", "gfx1153", 2, 90, 2.9, 0.72, 1, 1.8),  # assumed
    Gpu("Radeon RX 9060 XT", "gfx1200", 32, 320, 103, 12.8, 32, 2.2),  # assumed
    Gpu("Radeon RX 9070 XT", "gfx1201", 64, 640, 195, 24.3, 64, 2.2),
    Gpu("A100", "sm_80", 108, 2039, 312, 19.5, 40, 2.0),  # assumed
    Gpu("H100", "sm_90", 132, 3350, 989, 67, 50, 1.1),  # measured on an H200
)


def typical_gpu(arch: str) -> Gpu:
    """The card that defaults for `arch` are chosen for."""
    name = architecture(arch).name
    return next(gpu for gpu in PRODUCTS if gpu.arch == name)
