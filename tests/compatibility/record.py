"""Record what is new in the public API.

Run: python tests/compatibility/record.py
"""

import inspect
import json
from pathlib import Path

import skrep

SIGNATURES = Path(__file__).with_name("signatures.json")


def describe(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        "*" * (p.kind == p.KEYWORD_ONLY) + str(p.replace(annotation=p.empty))
        for p in parameters
        if p.name != "self"
    ]


def signatures():
    """Return each public callable's parameters; a star marks a keyword-only one."""
    things = {name: getattr(skrep, name) for name in skrep.__all__}
    things |= {
        f"datasets.{n}": getattr(skrep.datasets, n) for n in skrep.datasets.__all__
    }
    found = {}
    for name, thing in things.items():
        if callable(thing) and thing is not skrep.SkrepWarning:
            found[name] = describe(thing)
        methods = (
            inspect.getmembers(thing, inspect.isfunction)
            if inspect.isclass(thing)
            else []
        )
        for key, method in methods:
            is_public = key == "__call__" or not key.startswith("_")
            if is_public and inspect.unwrap(method).__module__.startswith("skrep"):
                found[f"{name}.{key}"] = describe(method)
    return found


if __name__ == "__main__":
    recorded = json.loads(SIGNATURES.read_text()) if SIGNATURES.exists() else {}
    for name, parameters in signatures().items():
        old = recorded.setdefault(name, [])
        old += [parameter for parameter in parameters if parameter not in old]
    lines = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(recorded.items()))
    SIGNATURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
