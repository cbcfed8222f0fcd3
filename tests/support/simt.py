"""Runs an `LlvmKernel` without a GPU. Its own LLVM IR is compiled for this processor, and each thread is a coroutine.

At an instruction of PTX a thread leaves its operands in a mailbox and yields. Once a whole warp has, `ptx_warps` does
the instruction. A warp runs on to the next barrier before another starts, which is the order that shows races.
"""

import ctypes
import functools
import re
import threading

import llvmlite.binding as llvm
import numpy as np

from stoker.targets.cuda.kernel import ENTRY
from tests.support.ptx_warps import WARP, SharedMemory, Warp

_MOST_THREADS, _SLOTS, _STACK_BYTES, _JUMP_BYTES = 256, 32, 1 << 19, 512
_NEW, _ENDED = -1, -2
_ASSEMBLY = re.compile(r'call (\{.*?\}|\w+) asm (?:sideeffect )?"(.*?)", ".*?"\((.*)\) nounwind.*')
_mail = np.zeros((_MOST_THREADS, _SLOTS), np.int64)
_arguments = np.zeros(256, np.int64)
_stacks = np.empty((_MOST_THREADS, _STACK_BYTES), np.uint8)
_jumps = np.empty((_MOST_THREADS + 8, _JUMP_BYTES), np.uint8)
_lock = threading.Lock()


def _address(array):
    return f"inttoptr (i64 {array.ctypes.data} to ptr)"


# `setcontext` only gives a thread its stack, since it costs a system call. glibc's `uc_stack` is 16 bytes in.
_SCHEDULER = f"""
@thread = global i32 0
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32)
declare i32 @getcontext(ptr)
declare i32 @setcontext(ptr)
declare void @makecontext(ptr, ptr, i32, ...)

define ptr @mailbox() {{
  %thread = load i32, ptr @thread
  %box = getelementptr [{_SLOTS} x i64], ptr {_address(_mail)}, i32 %thread
  ret ptr %box
}}

define void @yield(i64 %instruction) {{
  %box = call ptr @mailbox()
  store i64 %instruction, ptr %box
  %thread = load i32, ptr @thread
  %own = getelementptr [{_JUMP_BYTES} x i8], ptr {_address(_jumps)}, i32 %thread
  %resumed = call i32 @_setjmp(ptr %own) returns_twice
  switch i32 %resumed, label %done [i32 0, label %leave]
leave:
  call void @_longjmp(ptr {_address(_jumps[_MOST_THREADS])}, i32 1)
  unreachable
done:
  ret void
}}

define void @resume(i32 %thread) {{
  %context = alloca [8192 x i8], align 64
  store i32 %thread, ptr @thread
  %box = call ptr @mailbox()
  %state = load i64, ptr %box
  %yielded = call i32 @_setjmp(ptr {_address(_jumps[_MOST_THREADS])}) returns_twice
  switch i32 %yielded, label %done [i32 0, label %enter]
enter:
  switch i64 %state, label %again [i64 {_NEW}, label %start]
again:
  %own = getelementptr [{_JUMP_BYTES} x i8], ptr {_address(_jumps)}, i32 %thread
  call void @_longjmp(ptr %own, i32 1)
  unreachable
start:
  call i32 @getcontext(ptr %context)
  %stack = getelementptr [{_STACK_BYTES} x i8], ptr {_address(_stacks)}, i32 %thread
  %base = getelementptr i8, ptr %context, i32 16
  %size = getelementptr i8, ptr %context, i32 32
  store ptr %stack, ptr %base
  store i64 {_STACK_BYTES}, ptr %size
  call void (ptr, ptr, i32, ...) @makecontext(ptr %context, ptr @body, i32 0)
  call i32 @setcontext(ptr %context)
  unreachable
done:
  ret void
}}

define void @resume_warp(i32 %first) {{
  {" ".join(f"%t{lane} = add i32 %first, {lane} call void @resume(i32 %t{lane})" for lane in range(WARP))}
  ret void
}}

define i32 @tid.x() {{
  %thread = load i32, ptr @thread
  ret i32 %thread
}}

define i32 @ctaid.x() {{
  %block = load i32, ptr {_address(_arguments[-1:])}
  ret i32 %block
}}

define <2 x half> @fma.f16x2(<2 x half> %a, <2 x half> %b, <2 x half> %c) {{
  {" ".join(f"%wide.{x} = fpext <2 x half> %{x} to <2 x float>" for x in "abc")}
  %product = fmul <2 x float> %wide.a, %wide.b
  %sum = fadd <2 x float> %product, %wide.c
  %rounded = fptrunc <2 x float> %sum to <2 x half>
  ret <2 x half> %rounded
}}
"""


def _dp4a(left, right):
    lines = [
        f"%bytes{at} = bitcast i32 %a{at} to <4 x i8> %wide{at} = {how} <4 x i8> %bytes{at} to <4 x i32>"
        for at, how in enumerate("sext" if kind == "s32" else "zext" for kind in (left, right))
    ]
    return f"""{" ".join(lines)} %products = mul <4 x i32> %wide0, %wide1
        %sum = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> %products) %r = add i32 %sum, %a2 ret i32 %r"""


_OF_ONE_THREAD = {
    "ex2.approx.ftz.f32": "%r = call float @llvm.exp2.f32(float %a0) ret float %r",
    "sqrt.approx.ftz.f32": "%r = call float @llvm.sqrt.f32(float %a0) ret float %r",
    "rcp.approx.ftz.f32": "%r = fdiv float 1.0, %a0 ret float %r",
    **{f"dp4a.{a}.{b}": _dp4a(a, b) for a in ("s32", "u32") for b in ("s32", "u32")},
}


def _through_mailbox(number, returned, types):
    lines = ["%box = call ptr @mailbox()"]
    lines += [f"%slot{at} = getelementptr i64, ptr %box, i32 {at + 1}" for at in range(max(len(types), 8))]
    for at, of in enumerate(types):
        lines += [f"store i64 0, ptr %slot{at}", f"store {of} %a{at}, ptr %slot{at}"]
    lines.append(f"call void @yield(i64 {number})")
    if not returned.startswith("{"):
        return [*lines, "ret void" if returned == "void" else f"%r = load {returned}, ptr %slot0 ret {returned} %r"]
    whole = "poison"
    for at, of in enumerate(returned[1:-1].split(", ")):
        lines += [f"%r{at} = load {of}, ptr %slot{at}", f"%s{at} = insertvalue {returned} {whole}, {of} %r{at}, {at}"]
        whole = f"%s{at}"
    return [*lines, f"ret {returned} {whole}"]


@functools.lru_cache(maxsize=64)
def _compiled(kernel):
    """The engine that holds the code, and the text and number of operands of each instruction."""
    instructions, functions = {}, [_SCHEDULER]

    def call(match):
        returned, text, arguments = match.groups()
        types = [argument.split()[0] for argument in arguments.split(", ") if argument]
        if (key := (text, len(types))) not in instructions:
            number = instructions[key] = len(instructions)
            body = _OF_ONE_THREAD.get(text.split()[0]) or "\n".join(_through_mailbox(number, returned, types))
            listed = ", ".join(f"{of} %a{at}" for at, of in enumerate(types))
            functions.append(f"define {returned} @instruction{number}({listed}) {{\n{body}\n}}")
        return f"call {returned} @instruction{instructions[key]}({arguments})"

    text = re.sub(r"(?m)^(!|@shared|declare.*(nvvm|fma\.v2f16)).*|ptx_kernel |__nv_", "", kernel.source)
    text = text.replace("llvm.nvvm.read.ptx.sreg.", "").replace("llvm.fma.v2f16", "fma.f16x2")
    text = _ASSEMBLY.sub(call, text.replace("ptrtoint ptr addrspace(3) @shared to i32", "add i32 0, 0"))
    types = ["i32" if parameter.type == "i32" else "i64" for parameter in kernel.parameters]
    loads = " ".join(f"%a{at} = load {of}, ptr {_address(_arguments[at:])}" for at, of in enumerate(types))
    passed = ", ".join(f"{of} %a{at}" for at, of in enumerate(types))
    body = f"define void @body() {{ {loads} call void @{ENTRY}({passed}) call void @yield(i64 {_ENDED}) unreachable }}"
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(features=features, opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("\n".join([text, *functions, body])), machine)
    engine.finalize_object()
    return engine, list(instructions)


def _run_to_barrier(resume, instructions, warp, mail):
    """Gives the barrier's text, or None if the warp has ended."""
    while True:
        resume()
        number = mail[0, 0]
        assert (mail[:, 0] == number).all(), "a warp diverged"
        if number == _ENDED:
            return None
        text, count = instructions[number]
        if text.startswith(("bar.sync", "bar.red.or")):
            return text
        if (results := warp.execute(text, mail[:, 1 : 1 + count])) is not None:
            words = np.ascontiguousarray(results).view(np.uint32)
            mail[:, 1 : 1 + words.shape[1]] = words


def run(kernel, arguments, blocks, allowed=None, conflicts=None):
    """`allowed` lists the (start, end) of all memory. See `SharedMemory` for `conflicts`."""
    allowed = None if allowed is None else np.array(sorted(allowed), np.int64).T
    with _lock, np.errstate(all="ignore"):
        engine, instructions = _compiled(kernel)
        resume = ctypes.CFUNCTYPE(None, ctypes.c_int)(engine.get_function_address("resume_warp"))
        mail, _arguments[: len(arguments)] = _mail[: WARP * kernel.warps], arguments
        for block in reversed(range(blocks)):
            shared, mail[:, 0], _arguments[-1] = SharedMemory(kernel.shared_bytes, conflicts), _NEW, block
            warps = [
                (functools.partial(resume, WARP * at), instructions, Warp(at, shared, allowed), own)
                for at, own in enumerate(np.split(mail, kernel.warps))
            ]
            while (reached := {_run_to_barrier(*warp) for warp in warps}) != {None}:
                assert len(reached) == 1, "the warps did not meet at one barrier"
                shared.barrier()
                mail[:, 1] = mail[:, 1].any()
