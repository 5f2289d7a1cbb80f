"""Puts into Triton's output the instructions that Triton cannot be asked for."""

import itertools
import re

from camshaft.backends.cuda.gluon import GluonCode
from camshaft.backends.cuda.wide_wgmma import with_wide_wgmmas
from camshaft.backends.tactic import Code
from camshaft.program.target import Feature, Target

_FMA_DECLARATION = re.compile(r"^declare (.*) (@llvm\.fmuladd\.(?:v(\d+))?f32)\(.*", re.MULTILINE)
_REDUX_DECLARATION = re.compile(r"^declare i32 (@llvm\.nvvm\.redux\.sync\.(\w+))\(.*", re.MULTILINE)
_MMA = re.compile(r"mma\.sync\.aligned\.(m16n8k16|m16n8k32)\.(\S+)\s+([^;]*);")
_DESCRIPTOR = re.compile(r"\.param \.align \d+ \.b8 (\w+)\[128\]")
_ORDER = re.compile(r"\.(relaxed|acquire|release|acq_rel)\b")
_ORDERED_ACCESS = re.compile(rf"(@!?%\w+\s+)?\b((?:atom|red|ld|st)\.\S*?{_ORDER.pattern}\S*)([^;]*;)")


def patch_llvm_ir(llvm_ir: str, code: Code, target: Target) -> str:
    """Puts functions of our own in the place of some intrinsics."""
    if Feature.DP4A in code.features:  # the dot's operands are packed bytes, and only a dot gives `llvm.fmuladd`
        llvm_ir, count = _FMA_DECLARATION.subn(_dp4a_function, llvm_ir)
        assert count, "the dot is not made of FMAs"
        llvm_ir = llvm_ir.replace("@llvm.fmuladd.", "@dp4a.")
    if not target.has(Feature.AMPERE_MMA):  # code for Turing's tensor cores has been lowered as for Ampere
        llvm_ir = _REDUX_DECLARATION.sub(_butterfly_function, llvm_ir).replace("@llvm.nvvm.redux.sync.", "@butterfly.")
    return llvm_ir


def _dp4a_function(declaration: re.Match[str]) -> str:
    """A definition in the place of an FMA's declaration, for one float or a vector of them."""
    kind, name, lanes = declaration.groups()
    dp4a = 'call float asm "dp4a.s32.s32 $0, $1, $2, $3;", "=f,f,f,f"(float %a{0}, float %b{0}, float %c{0})'
    body = [] if lanes else [f"%sum = {dp4a.format('')}"]
    result = "poison" if lanes else "%sum"
    for lane in range(int(lanes or 0)):
        body += [f"%{x}{lane} = extractelement {kind} %{x}, i32 {lane}" for x in "abc"]
        body.append(f"%sum{lane} = {dp4a.format(lane)}")
        body.append(f"%sums{lane} = insertelement {kind} {result}, float %sum{lane}, i32 {lane}")
        result = f"%sums{lane}"
    header = f"define internal {kind} {name}({kind} %a, {kind} %b, {kind} %c) alwaysinline {{"
    return "\n".join([header, *body, f"ret {kind} {result}", "}"])


def _butterfly_function(declaration: re.Match[str]) -> str:
    """A definition by shuffles in the place of Ampere's reduction of integers across a whole warp."""
    name, op = declaration.groups()
    instruction = f"{op[1:]}.u32" if op[0] == "u" else f"{op}.b32" if op in ("and", "or", "xor") else f"{op}.s32"
    steps = [
        f"shfl.sync.bfly.b32 other, $0, {lanes}, 31, -1; {instruction} $0, $0, other;" for lanes in (16, 8, 4, 2, 1)
    ]
    return f"""define internal i32 {name}(i32 %x, i32 %mask) alwaysinline convergent {{
        %all = call i32 asm sideeffect "{{ .reg .b32 other; {" ".join(steps)} }}", "=r,0"(i32 %x) convergent
        ret i32 %all }}"""


def patch_ptx(ptx: str, code: Code, target: Target) -> str:
    if Feature.TENSOR_CORES in code.features:
        if code.int8_mma_types:  # Triton writes only `s8.s8`
            ptx, count = re.subn(r"(?<=\.s32\.)s8\.s8\b", code.int8_mma_types, ptx)
            assert count and "dp4a" not in ptx, "the dot is not on tensor cores"
        if not target.has(Feature.AMPERE_MMA):
            ptx = _MMA.sub(_as_turing_mma, ptx)
    if isinstance(code, GluonCode) and code.strips > 1:
        ptx = with_wide_wgmmas(ptx, code.strips)
    if code.kernel.maps:
        ptx = _with_descriptors_prefetched(ptx)
    if not target.has(Feature.SCOPED_ATOMICS):
        ptx = _ORDERED_ACCESS.sub(_between_fences, ptx)
    return ptx.replace(".shared::cta", ".shared") if target.oldest_driver < 11080 else ptx  # its name before PTX 7.8


def _with_descriptors_prefetched(ptx: str) -> str:
    """Has the first thread fetch the TMA descriptors on entry, so that no copy after the PDL wait has to."""
    fetches = "".join(
        f"mov.b64 map, {name}; cvta.param.u64 map, map; @is_first prefetch.tensormap [map]; "
        for name in _DESCRIPTOR.findall(ptx)
    )
    block = "{ .reg .b64 map; .reg .b32 thread; .reg .pred is_first; mov.u32 thread, %tid.x; "
    block += f"setp.eq.u32 is_first, thread, 0; {fetches}}}\n"
    body = ptx.index("\n{\n", ptx.index(".entry")) + len("\n{\n")
    return ptx[:body] + block + ptx[body:]


def _as_turing_mma(match: re.Match[str]) -> str:
    """One of Ampere's MMAs as Turing's, whose K is half as long. The fragments lie in the same registers."""
    shape, qualifiers, operands = match.groups()
    d, a, b, c = (re.findall(r"[^\s,]+", fragment) for fragment in re.findall(r"\{(.*?)\}", operands, re.DOTALL))

    def mma(shape: str, *fragments: list[str]) -> str:
        listed = ", ".join("{" + ", ".join(registers) + "}" for registers in fragments)
        return f"mma.sync.aligned.{shape}.{qualifiers} {listed};"

    if shape == "m16n8k16":
        return mma("m16n8k8", d, a[:2], b[:1], c) + mma("m16n8k8", d, a[2:], b[1:], d)
    halves = []  # for INT8, M is halved as well
    for k, m in itertools.product(range(2), repeat=2):
        rows = slice(2 * m, 2 * m + 2)
        halves.append(mma("m8n8k16", d[rows], [a[2 * k + m]], [b[k]], (d if k else c)[rows]))
    return "".join(halves)


def _between_fences(match: re.Match[str]) -> str:
    """An access that acquires or releases, as a plain one with a fence after or before it."""
    predicate, instruction, order, operands = match.groups(default="")
    plain = _ORDER.sub("", instruction).replace(".gpu", "")
    plain = re.sub(r"^(ld|st)\b", r"\1.volatile", plain)
    fence = f"{predicate}membar.gl; "
    before, after = fence * (order in ("release", "acq_rel")), fence * (order in ("acquire", "acq_rel"))
    return f"{before}{predicate}{plain}{operands} {after}"
