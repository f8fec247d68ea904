"""The `--device` flag."""

import argparse


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("hip", "cuda", "sim"),
        help="by default the GPU; sim is the kernel simulator, on the CPU",
    )
