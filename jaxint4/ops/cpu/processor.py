"""What this processor can do, and machine code for it."""

import dataclasses
import functools
import platform
import sys
import threading

import llvmlite.binding as llvm

from jaxint4.ops.cpu.ir import Module

_compiling = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Processor:
    """An x86-64 processor, by LLVM's names for it and for the features it has."""

    name: str
    features: frozenset[str]

    def __repr__(self) -> str:
        """The same in every process, unlike a set's, since it names compiled kernels."""
        return f"Processor({self.name!r}, {sorted(self.features)})"

    def __str__(self) -> str:
        return "AVX-512" if self.lanes == 16 else "AVX2"

    @property
    def is_supported(self) -> bool:
        return {"avx2", "fma", "f16c"} <= self.features

    @property
    def lanes(self) -> int:
        """32-bit values in a vector."""
        return 16 if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self.features else 8

    @property
    def has_byte_dot(self) -> bool:
        return ("avx512vnni" if self.lanes == 16 else "avxvnni") in self.features

    @property
    def prefetches_to_outer_caches(self) -> bool:
        """AMD's Zen streams a tenth faster if they are bypassed; Intel's prefetchers need them."""
        return not self.name.startswith("znver")

    @property
    def has_bfloat16_dot(self) -> bool:
        return self.lanes == 16 and "avx512bf16" in self.features


@functools.cache
def host() -> Processor:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return Processor(f"{platform.machine()} on {sys.platform}", frozenset())
    features = llvm.get_host_cpu_features()
    return Processor(llvm.get_host_cpu_name(), frozenset(f for f in features if features[f]))


def compile_function(module: Module, name: str, processor: Processor) -> int:
    """Returns the address of one function. Its code lasts as long as the process."""
    # The name only tunes the code: a virtual machine may lack features that it implies.
    source = str(module).replace(" nounwind {", f' nounwind "tune-cpu"="{processor.name}" {{')
    with _compiling:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            "x86-64", ",".join(f"+{f}" for f in sorted(processor.features)), opt=2, jit=True
        )
        parsed = llvm.parse_assembly(source)
        parsed.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(parsed, passes)
        engine = llvm.create_mcjit_compiler(parsed, machine)
        engine.finalize_object()
        address: int = engine.get_function_address(name)
        engine.detach()  # never freed: a worker may still be spinning while Python exits
    return address
