"""Runs gfx machine code on tinygrad's emulator. docs/internals/testing.md says what is checked."""
