"""Reads and checks what callers pass, so that bad input fails at the call, not at evaluation."""
