"""The persistent kernel, which runs other kernels as its phases."""
