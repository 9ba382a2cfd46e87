"""The GPU emulator."""
