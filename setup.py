"""Builds the kernels with ninja against LibTorch's stable ABI, so one build serves torch >= 2.10.

torch's own CUDAExtension needs a GPU or an architecture list, and an nvcc that matches the torch
of the build environment. Calling the compilers directly needs neither.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NVCC = shutil.which(os.environ.get("NVCC", "nvcc"))
CXX = os.environ.get("CXX", "c++")
COMMON = "-std=c++20 -O3 -DTORCH_TARGET_VERSION=0x020a000000000000"
# No contraction into fused multiply-adds: every device must round as the reference does.
CXX_FLAGS = f"{COMMON} -fPIC -fvisibility=hidden -ffp-contract=off -Wall -Wno-psabi"
# These let the compiler vectorize row kernels. They change no result.
CXX_FLAGS += " -fopenmp-simd -fno-trapping-math -fno-math-errno"
NVCC_FLAGS = (
    f"{COMMON} -DUSE_CUDA --fmad=false -diag-suppress 128 --expt-relaxed-constexpr --threads 0"
    f" -Xcompiler -fPIC,-fvisibility=hidden -arch={os.environ.get('NVCC_ARCH', 'all-major')}"
)
# One CPU library for each instruction set. Python loads the one that torch itself would use.
INSTRUCTION_SETS = {"default": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": "-march=x86-64-v3", "avx512": "-march=x86-64-v4"}
if selected := os.environ.get("CPU_INSTRUCTION_SET"):
    INSTRUCTION_SETS = {selected: INSTRUCTION_SETS[selected]}


def find_package_directory(package: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise SystemExit(f"The build needs {package}: pip install {package}")
    return Path(spec.origin).parent


def create_extension(name: str, patterns: list[str], flags: str) -> Extension:
    sources = sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))
    return Extension(f"thundernna_ext.{name}", sources, extra_compile_args=flags.split())


def quote_path(path: Path | str) -> str:
    return shlex.quote(str(path)).replace("$", "$$")


def join_sources(sources: list[str], joined: Path) -> list[str]:
    """Compiles the sources that reach nvcc as one file, since parsing torch's headers, once for
    each GPU architecture, takes longer than compiling a kernel."""
    shared = [source for source in sources if source.endswith(("kernel.cpp", ".cu"))]
    if not shared:
        return sources
    text = "".join(f'#include "{Path(source).relative_to("csrc")}"\n' for source in shared)
    joined.parent.mkdir(parents=True, exist_ok=True)
    if not joined.exists() or joined.read_text() != text:
        joined.write_text(text)
    return [str(joined), *(source for source in sources if source not in shared)]


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        torch = find_package_directory("torch")
        # pybind11 comes first: the copy inside some torch releases refuses the stable ABI.
        directories = [find_package_directory("pybind11") / "include", torch / "include"]
        directories.append(Path(sysconfig.get_path("include")))
        includes = " ".join(f"-isystem {quote_path(directory)}" for directory in directories)
        # Linking to libtorch alone reaches libtorch_cuda when the user's torch has it.
        link = f"-shared $in -o $out -L{quote_path(torch / 'lib')} -Xlinker --no-as-needed -ltorch"
        lines = [f"builddir = {self.build_temp}"]
        for rule, compiler, flags in [("cpp", CXX, CXX_FLAGS), ("cu", NVCC, NVCC_FLAGS)]:
            lines += [
                f"rule compile_{rule}",
                f"  command = {compiler} {flags} $flags -Icsrc {includes}"
                " -MD -MF $out.d -c $in -o $out",
                "  depfile = $out.d",
                f"rule link_{rule}",
                f"  command = {compiler} {link}",
            ]
        targets = {}
        for extension in self.extensions:
            directory = f"{self.build_temp}/{extension.name}"
            rule = "cu" if extension.name.endswith("_cuda") else "cpp"
            sources = join_sources(extension.sources, Path(f"{directory}.cpp"))
            objects = [f"{directory}/{index}.o" for index in range(len(sources))]
            for source, target in zip(sources, objects, strict=True):
                lines.append(f"build {target}: compile_{rule} {source}")
                lines.append(f"  flags = {' '.join(extension.extra_compile_args)}")
            lines.append(f"build {directory}.so: link_{rule} {' '.join(objects)}")
            targets[f"{directory}.so"] = Path(self.get_ext_fullpath(extension.name))
        build_file = Path(self.build_temp, "build.ninja")
        build_file.parent.mkdir(parents=True, exist_ok=True)
        build_file.write_text("\n".join(lines) + "\n")
        subprocess.run(["ninja", "-f", str(build_file)], check=True)
        for built, installed in targets.items():
            installed.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(built, installed)


libraries = [create_extension("_C", ["module.cpp"], f"-O1 -DWITH_CUDA={int(NVCC is not None)}")]
for name, march in INSTRUCTION_SETS.items():
    libraries.append(create_extension(f"_cpu_{name}", ["ops/*/cpu.cpp", "ops/*/kernel.cpp"], march))
if NVCC is not None:
    libraries.append(create_extension("_cuda", ["ops/*/cuda.cu", "ops/*/kernel.cpp"], "-x cu"))

setup(ext_modules=libraries, cmdclass={"build_ext": BuildWithNinja})
