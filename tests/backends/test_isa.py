"""Every instruction set: compiled for its target, and run against the native one as far as this CPU allows."""

import json

import llvmlite.binding as llvm
import numpy as np
import pytest
from gguf_files import TELLING_TYPES, quantised
from llvmlite import ir
from support import new_model, run_python

from bypath.backends.cpu.formats import weight_format
from bypath.backends.cpu.ggml.types import GGML_FORMATS
from bypath.backends.cpu.kernels import isa, sums
from bypath.backends.cpu.kernels.memory import ADDRESS

AVX2 = "+avx,+avx2,+fma,+f16c"
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
FORMATS = ("f32", "int8", "int4b", "int4n", "int5", "int6", "int8b", "int8r")
LONG_TEXT = 40  # scored tokens
TARGETS = {
    "plain": (X86, "", "pmullw"),
    "avx2": (X86, AVX2, "vpmaddubsw"),
    "avx-vnni": (X86, AVX2 + ",+avxvnni", "vpdpbusd"),
    "avx512-vnni": (X86, AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512vnni", "vpdpbusd"),
    "arm-dot": (ARM, "+neon,+dotprod", "sdot"),
}
VNNI_STAND_IN = """
        from bypath.backends.cpu.kernels import isa
        for name in ("add", "add_pairs", "look_up"):
            setattr(isa.Vnni, name, getattr(isa.Plain, name))
        isa.ISA = isa.choose({!r}, {!r})
"""
# Only the choice of loops sees this feature. Given to the compiler, it would crash an Intel host.
AS_ON_AMD = """
        from bypath.backends.cpu.kernels import isa
        isa.TARGET = (*isa.TARGET[:2], isa.TARGET[2] + ",+sse4a")
"""


@pytest.mark.parametrize("weights", ["int8", "int4b", "int4n", "int6", "int8b", *TELLING_TYPES])
@pytest.mark.parametrize("name", TARGETS)
def test_the_dot_product_compiles_to_its_instruction(name, weights):
    triple, features, instruction = TARGETS[name]
    chosen, module = isa.choose(triple, features), ir.Module()
    assert chosen.name == name
    function = ir.Function(module, ir.FunctionType(isa.FLOATS, [ADDRESS, isa.I64, ADDRESS]), "sums")
    builder, (tile, columns, inputs) = ir.IRBuilder(function.append_basic_block()), function.args
    builder.ret(
        *sums.integer_sums(
            builder,
            chosen,
            GGML_FORMATS.get(weights) or weight_format(weights),
            sums.Tiles([tile], columns, columns, columns),
            [inputs],
        )[0]
    )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    assert instruction in machine.emit_assembly(llvm.parse_assembly(str(module)))


@pytest.fixture(scope="module")
def scores_under(tmp_path_factory):
    """Weights of one size and sign, and like inputs, are the worst case for sums held in 16 bits."""
    folders = [str(tmp_path_factory.mktemp("model")) for _ in range(2)]
    model = new_model("both", initializer_range=0.08)
    model.save_pretrained(folders[0])
    for parameter in model.parameters():
        parameter.data = 0.02 + 0.02 * parameter.data
    model.save_pretrained(folders[1])
    files = [str(quantised(tmp_path_factory.mktemp("gguf"), TELLING_TYPES))]
    # One to four tokens take loops of their own.
    texts = [([1, 2, 3], range(4, 4 + LONG_TEXT)), *(([1], range(2, 2 + count)) for count in range(1, 5))]
    script = f"""
        import json, bypath
        from bypath.backends.cpu.kernels.tiles import ISA, STREAMS
        engines = [bypath.Engine(folder, weights) for folder in {folders} for weights in {FORMATS}]
        engines += [bypath.Engine(file) for file in {files}]
        scores = [[x for text in {texts} for x in engine.score(*text)] for engine in engines]
        print(json.dumps([[ISA.name, STREAMS], scores]))
    """
    native = json.loads(run_python(script))[1]
    return lambda before, **environment: (*json.loads(run_python(before + script, **environment)), native)


def host_has(triple, features):
    have = llvm.get_host_cpu_features().flatten().split(",")
    return not features or (isa.TARGET[0].startswith(triple[:6]) and set(features.split(",")) <= set(have))


@pytest.mark.parametrize(
    "name, is_amd, streams",
    [
        ("plain", False, 1),
        ("avx2", False, 8),
        ("avx2", True, 4),
        ("avx-vnni", False, 8),
        ("avx512-vnni", False, 8),
        ("avx512-vnni", True, 1),
        ("arm-dot", False, 1),
    ],
)
def test_each_instruction_set_agrees_with_the_native_one(scores_under, name, is_amd, streams):
    triple, features, _ = TARGETS[name]
    before = AS_ON_AMD * is_amd
    if "vnni" in name and not host_has(triple, features):
        # Its own loops still run, with plain code in place of its instructions.
        features, before = AVX2, before + VNNI_STAND_IN.format(triple, features)
    if not host_has(triple, features):
        pytest.skip(f"this CPU has no {name}")
    used, scores, native = scores_under(before, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)
    assert used == [name, streams]
    # The integers are equal. Without a fused multiply-add floats round otherwise, which can move a quantised input.
    for part in np.hsplit(np.abs(np.array(scores) - native), [LONG_TEXT]):  # or the short texts would dilute the mean
        errors = part.mean(1)
        assert errors[[0, len(FORMATS)]].max() < 1e-5
        assert errors.max() < (1e-5 if "fma" in features else 5e-3)
