"""A process that compiles LLVM IR: one JSON request a line in, one JSON reply a line out.

llvmlite lets one thread at a time into LLVM, so using several cores takes several processes.
"""

import base64
import json
import os
import select
import sys
import types

_IDLE_SECONDS = 60


def main() -> None:
    # Importing the packages around the compiler would take longer than most of its work.
    folder = os.path.dirname(os.path.abspath(__file__))
    for name, path in (("stoker", os.path.dirname(folder)), ("stoker.native", folder)):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [path]
    from stoker.native.compile import compile_object
    from stoker.native.machine import Machine

    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        request = json.loads(line)
        name, architecture, cpu, features = request["machine"]
        machine = Machine(name, architecture, cpu, frozenset(features))
        code = compile_object(request["text"], machine, quick=request["quick"])
        print(json.dumps({"object": base64.b64encode(code).decode()}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
