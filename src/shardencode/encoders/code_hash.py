"""A hash of a user's Python file that ignores comments and layout, and is the same in every version of Python."""

import ast

from shardencode.shard import digest

_QUOTES = ("'", '"', '"""', "'''")


def code_hash(source: str) -> str:
    return "v" + digest(ast.unparse(_Requoted().visit(ast.parse(source))))


class _Requoted(ast.NodeTransformer):
    """Fixes each f-string's quotes. Python 3.11 avoids those in its expressions, and later versions may not."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        self._visit_expressions(node)
        text = ast.unparse(node)
        quote = text[1:4] if text[1:4] in _QUOTES else text[1]
        body = text[1 + len(quote) : -len(quote)]
        constants = [str(part.value) for part in node.values if isinstance(part, ast.Constant)]
        fitting = [other for other in _QUOTES if other not in body] or [quote]
        # Like Python, prefer a quote that the constants do not end in, and of those the later ones above all.
        quote = min(fitting, key=lambda other: [constant.endswith(other[0]) for constant in reversed(constants)])
        return ast.Name(f"f{quote}{body}{quote}")

    def _visit_expressions(self, node: ast.JoinedStr) -> None:
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                part.value = self.visit(part.value)
                if isinstance(part.format_spec, ast.JoinedStr):
                    self._visit_expressions(part.format_spec)
