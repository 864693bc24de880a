"""Which top-level statements of a module can affect one of its functions."""

import ast
import builtins
import importlib.util
from collections.abc import Iterable, Iterator, Sequence

# A call into these has no side effect on a network, so an unused assignment of its result is irrelevant.
_PURE_MODULES = {"fractions", "itertools", "math", "numpy", "pathlib", "texbias"}
_PURE_BUILTINS = {"dict", "enumerate", "float", "int", "len", "list", "max", "min", "range", "reversed"}
_PURE_BUILTINS |= {"round", "set", "sorted", "str", "sum", "tuple", "zip"}

# Their decorators and base classes register nothing, so an unused definition with one is irrelevant.
_PURE_DEFINITION_MODULES = {"dataclasses", "functools", "texbias", "torch"}

# With one of these, code can reach a definition without naming it.
_REFLECTION = {"eval", "exec", "globals", "locals", "vars"}


def select_statements(body: Sequence[ast.stmt], package: str, function_name: str | None) -> list[ast.stmt]:
    """The statements with side effects, and the definitions that they or `function_name` refer to.

    Without `function_name`, every definition is selected. Neither case selects a docstring, the `__main__`
    block or a `Sweep`, unless a selected statement refers to a name that it binds.
    """
    imports = dict(pair for statement in body for pair in resolve_imports(statement, package))
    bound_names = [_get_bound_names(statement) for statement in body]
    local_names = set[str]().union(*bound_names) - set(imports)
    selected = {
        index
        for index, statement in enumerate(body)
        if not _is_script_code(statement, imports)
        and not (function_name and _is_pure_definition(statement, imports, local_names))
    }
    referenced = {function_name or ""}
    while True:
        nodes = [node for index in selected for node in ast.walk(body[index])]
        referenced |= {node.id for node in nodes if isinstance(node, ast.Name)}
        if not (added := {index for index, names in enumerate(bound_names) if names & referenced} - selected):
            break
        selected |= added
    if function_name and any(map(_is_reflection, nodes)):
        return select_statements(body, package, None)
    return [body[index] for index in sorted(selected)]


def resolve_imports(node: ast.AST, package: str) -> Iterator[tuple[str, str]]:
    """For an import statement, each name that it binds with an absolute name that it may import."""
    if isinstance(node, ast.Import):
        yield from ((alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(package):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            yield from ((alias.asname or alias.name, each) for each in (module, f"{module}.{alias.name}"))


def list_identifiers(nodes: Iterable[ast.AST]) -> set[str]:
    """The names and attribute names among `nodes`."""
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in nodes
        if isinstance(node, ast.Name | ast.Attribute)
    }


def _is_reflection(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):  # not `model.eval()` or `model.modules()`
        return node.attr == "__subclasses__" or ast.unparse(node) == "sys.modules"
    return isinstance(node, ast.Name) and node.id in _REFLECTION


def _is_script_code(statement: ast.stmt, imports: dict[str, str]) -> bool:
    match statement:
        case ast.Expr(ast.Constant()):
            return True
        case ast.If(test, orelse=[]):
            return ast.unparse(test) in ("__name__ == '__main__'", "'__main__' == __name__")
        case ast.Assign(value=ast.Call(function)) | ast.AnnAssign(value=ast.Call(function)):
            return _get_module(function, imports) == "texbias" and ast.unparse(function).endswith("Sweep")
    return False


def _is_pure_definition(statement: ast.stmt, imports: dict[str, str], local_names: set[str]) -> bool:
    """Whether the statement does nothing but bind names."""

    def is_pure_call(call: ast.Call) -> bool:
        is_builtin = isinstance(call.func, ast.Name) and call.func.id in _PURE_BUILTINS - local_names
        return is_builtin or _get_module(call.func, imports) in _PURE_MODULES

    def is_pure_modifier(expression: ast.expr) -> bool:
        module = _get_module(expression, imports)
        is_library = module in _PURE_DEFINITION_MODULES and "register" not in ast.unparse(expression)
        return is_library or hasattr(builtins, ast.unparse(expression))

    evaluated: list[ast.AST]
    match statement:
        case ast.Import() | ast.ImportFrom():
            return all(alias.name != "*" for alias in statement.names)
        case ast.FunctionDef(decorator_list=decorators) if all(map(is_pure_modifier, decorators)):
            evaluated = [statement.args]
        case ast.ClassDef(keywords=[]):
            # A base class of the user's can register its subclasses.
            return all(map(is_pure_modifier, [*statement.bases, *statement.decorator_list])) and all(
                isinstance(each, ast.FunctionDef)
                or _is_script_code(each, imports)
                or isinstance(each, ast.Pass)
                or _is_pure_definition(each, imports, local_names)
                for each in statement.body
            )
        case ast.Assign() | ast.AnnAssign():
            evaluated = [statement]
        case _:
            return False
    nodes = [node for each in evaluated for node in ast.walk(each)]
    mutates = any(
        isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store) for node in nodes
    )
    return not mutates and all(is_pure_call(node) for node in nodes if isinstance(node, ast.Call))


def _get_module(expression: ast.expr, imports: dict[str, str]) -> str:
    """The top-level module that a dotted name such as `np.linspace` comes from, or ""."""
    while isinstance(expression, ast.Attribute | ast.Call):
        expression = expression.value if isinstance(expression, ast.Attribute) else expression.func
    return imports.get(expression.id, "").partition(".")[0] if isinstance(expression, ast.Name) else ""


def _get_bound_names(node: ast.AST) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
        return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return {name for child in ast.iter_child_nodes(node) for name in _get_bound_names(child)}
