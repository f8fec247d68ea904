"""Runs gfx machine code on tinygrad's emulator. docs/machine-code.md says what is checked."""
