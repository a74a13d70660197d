"""The small language that kernels are written in: vectors, pointers and structs, and its compiler."""
