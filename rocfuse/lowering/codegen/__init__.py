"""From lowered kernels to binaries: the toolchain, its workers and their cache."""
