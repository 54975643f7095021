import runpy

import pytest

from keras_vlad.models.source_code import dump_syntax_tree

EXPECTED_TREE = (
    "Lambda(args=arguments(args=[arg(arg='x')]), "
    "body=BinOp(left=Name(id='x', ctx=Load()), op=Div(), right=Constant(value=2)))"
)


def load_function(path, source):
    path.write_text(source)
    return runpy.run_path(str(path))["function"]


@pytest.mark.parametrize(
    "source",
    [
        "function = lambda x: x / 2",
        "\n\nfunction = (lambda x: (x\n/ 2))  # A comment.",
        "first, function, last = lambda x: x / 3, lambda x: x / 2, lambda x: x / 4",
        "function = (lambda: lambda x: x / 2)()",
    ],
)
def test_lambda_tree_is_independent_of_layout(tmp_path, source):
    assert dump_syntax_tree(load_function(tmp_path / "module.py", source).__code__) == EXPECTED_TREE


def test_outer_lambda_is_not_confused_with_inner_lambda(tmp_path):
    function = load_function(tmp_path / "module.py", "function = lambda y: lambda x: x / 2")
    assert (
        dump_syntax_tree(function.__code__)
        == f"Lambda(args=arguments(args=[arg(arg='y')]), body={EXPECTED_TREE})"
    )


def test_decorated_method_is_found(tmp_path):
    source = "class A:\n    @staticmethod\n    def call(x):\n        return -x\nfunction = A.call"
    tree = dump_syntax_tree(load_function(tmp_path / "module.py", source).__code__)
    assert tree.startswith("FunctionDef(name='call'") and "USub" in tree


def test_edited_or_missing_source_returns_none(tmp_path):
    function = load_function(path := tmp_path / "module.py", "function = lambda x: x / 2")
    path.write_text("function = lambda x: x / 20")
    assert dump_syntax_tree(function.__code__) is None
    path.unlink()
    assert dump_syntax_tree(function.__code__) is None
