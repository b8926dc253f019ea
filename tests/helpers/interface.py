"""What a program can see of the installed qsdk."""

import inspect

import torch
import typer

import qsdk
import qsdk.distributed
import qsdk.testing
from qsdk._cli import build_app


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default).split(" at 0x")[0]] for p in found]


def interface():
    """Every public name with its parameters, each torch op's schema, and each command's flags."""
    names = {}
    for module in (qsdk, qsdk.nn, qsdk.backend, qsdk.distributed, qsdk.testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            names[path] = parameters(value) if callable(value) and not is_error else None
            for owner in getattr(value, "__mro__", ()):
                own = [*vars(owner), *vars(owner).get("__annotations__", ())] * owner.__module__.startswith("qsdk")
                for member in (member for member in own if not member.startswith("_")):
                    method = getattr(value, member, None)
                    names[f"{path}.{member}"] = parameters(method) if inspect.isroutine(method) else None
    schemas = map(str, torch._C._jit_get_all_schemas())
    operators = sorted(schema for schema in schemas if schema.startswith("qsdk::"))
    commands = {
        name: sorted(flag for parameter in command.params for flag in parameter.opts)
        for name, command in typer.main.get_command(build_app()).commands.items()
    }
    return {"names": names, "operators": operators, "commands": commands}
