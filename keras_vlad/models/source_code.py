"""A representation of a function's code that does not depend on the Python version."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType


def dump_syntax_tree(code: CodeType) -> str | None:
    """Returns the syntax tree of a function or lambda as text, without comments, layout or line numbers.

    Returns `None` if the source is unavailable, or has been edited since `code` was compiled from it.
    """
    with suppress(OSError, SyntaxError, ValueError):
        tree, compiled = _parse_module("".join(inspect.findsource(code)[0]))
        if code in compiled:
            # `ast.walk` is breadth-first, so the last candidate is the innermost.
            *_, node = (node for node in ast.walk(tree) if _contains_code(node, code))
            return ast.dump(node)
    return None


@lru_cache(maxsize=8)
def _parse_module(source: str) -> tuple[ast.Module, set[CodeType]]:
    tree = ast.parse(source)
    return tree, set(_walk_code(compile(tree, "", "exec", dont_inherit=True)))


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _contains_code(node: ast.AST, code: CodeType) -> bool:
    """Returns whether `node` is the definition of `code`, or a lambda around it on the same line."""
    if isinstance(node, ast.FunctionDef):
        first_line = (node.decorator_list[0] if node.decorator_list else node).lineno
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda) or (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    starts = [(line, column) for line, _, column, end_column in code.co_positions() if end_column]
    return all(start <= position <= end for position in starts)
