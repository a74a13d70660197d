"""Finds the back end's kernels, so that a test can insist on covering a new one."""

import ast
import importlib.util
from pathlib import Path


def launched_kernels():
    """The names of those that the host launches: all that return nothing, and that no other calls."""
    folder = Path(importlib.util.find_spec("shoal.worker.kernels.triton").origin).parent
    kernels = [
        node
        for file in folder.rglob("*.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(each).startswith(("kernel", "triton.jit")) for each in node.decorator_list)
    ]
    called = {
        ast.unparse(node.func).rpartition(".")[2]
        for kernel in kernels
        for node in ast.walk(kernel)
        if isinstance(node, ast.Call)
    }
    return {
        kernel.name for kernel in kernels if kernel.returns and ast.unparse(kernel.returns) == "None"
    } - called
