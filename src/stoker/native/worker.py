"""The processes that compile LLVM IR. llvmlite lets one thread at a time into LLVM, so several cores take several."""

import base64

from stoker.native.compile import compile_object
from stoker.native.machine import Machine
from stoker.workers import Message, serve


def _reply(request: Message) -> Message:
    name, architecture, cpu, features = request["machine"]
    machine = Machine(name, architecture, cpu, frozenset(features))
    return {"object": base64.b64encode(compile_object(request["text"], machine, quick=request["quick"])).decode()}


if __name__ == "__main__":
    serve(_reply)
