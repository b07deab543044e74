"""A Griffe extension that prepares docstrings and signatures for the API reference."""

import annotationlib
import dataclasses
import inspect
import re
from typing import Any

import griffe


class ReferenceExtension(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        """Render doctests outside an Examples section as code blocks."""
        if obj.docstring:
            fenced = "```pycon\n\\g<0>\n```"
            obj.docstring.value = re.sub(r"(?m)^>>>.*(\n.+)*", fenced, obj.docstring.value)

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """Read a dataclass's signature at run time, since field helpers hide its defaults."""
        runtime_class = griffe.dynamic_import(cls.path)
        if not dataclasses.is_dataclass(runtime_class):  # A set is one without a decorator.
            return
        constructor = runtime_class.__init__
        signature = inspect.signature(constructor, annotation_format=annotationlib.Format.STRING)
        parameters = (
            griffe.Parameter(
                p.name,
                kind=griffe.ParameterKind[p.kind.name.lower()],
                annotation=None if p.annotation is p.empty else str(p.annotation),
                default=None if p.default is p.empty else repr(p.default),
            )
            for p in signature.parameters.values()
        )
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        )
