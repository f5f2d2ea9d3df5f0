"""Builds the kernels with ninja against LibTorch's stable ABI, so one build serves torch >= 2.10.

torch's own CUDAExtension needs a GPU or an architecture list, and an nvcc that matches the torch
of the build environment. Calling the compilers directly needs neither.
"""

import os
import platform
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NVCC = shutil.which(os.environ.get("NVCC", "nvcc"))
CXX = os.environ.get("CXX", "c++")
COMMON = "-std=c++20 -DTORCH_TARGET_VERSION=0x020a000000000000"
# No contraction into fused multiply-adds: every device must round as the reference does.
CXX_FLAGS = f"{COMMON} -O3 -fPIC -fvisibility=hidden -ffp-contract=off -Wall -Wno-psabi"
# These let the compiler vectorize row kernels. They change no result.
CXX_FLAGS += " -fopenmp-simd -fno-trapping-math -fno-math-errno"
NVCC_FLAGS = (
    f"{COMMON} -DUSE_CUDA --fmad=false -diag-suppress 128 --expt-relaxed-constexpr --threads 0"
    " -O1 -Xcompiler -fPIC,-fvisibility=hidden"  # For the host code, which only launches kernels.
)
# One CPU library for each instruction set. Python loads the one that torch itself would use.
INSTRUCTION_SETS = {"default": ""}
if platform.machine() == "x86_64":
    # Few x86 processors lack AVX2, so their library is the one that compiles fastest.
    INSTRUCTION_SETS = {"default": "-O1", "avx2": "-march=x86-64-v3", "avx512": "-march=x86-64-v4"}
if selected := os.environ.get("CPU_INSTRUCTION_SET"):
    INSTRUCTION_SETS = {selected: INSTRUCTION_SETS[selected]}


def find_package_directory(package: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise SystemExit(f"The build needs {package}: pip install {package}")
    return Path(spec.origin).parent


def get_architecture_flags(nvcc: str) -> str:
    """By default, machine code for every GPU. From sm_80 on, it comes from one PTX file, which
    saves two thirds of each architecture's compilation."""
    if architecture := os.environ.get("NVCC_ARCH"):
        return f"-arch={architecture}"
    codes = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    majors = [code for code in codes if code.endswith("0") and int(code[3:]) >= 80]
    turing = "-gencode arch=compute_75,code=sm_75"
    return f"{turing} -arch=compute_80 -code=compute_80,{','.join(majors)}"


def create_extension(name: str, patterns: list[str], flags: str) -> Extension:
    sources = sorted(str(path) for pattern in patterns for path in Path("csrc").glob(pattern))
    return Extension(f"thundernna_ext.{name}", sources, extra_compile_args=flags.split())


def write_joined_source(sources: list[str], path: Path) -> None:
    """A library is compiled as one file, since parsing torch's headers takes longer than compiling
    most kernels."""
    text = "".join(f'#include "{Path(source).relative_to("csrc")}"\n' for source in sources)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def create_environment() -> dict[str, str]:
    """pip's isolated build has new directories each time. Outside the commands and the dependency
    files, they leave an earlier build up to date."""
    torch = find_package_directory("torch")
    # pybind11 comes first: the copy inside some torch releases refuses the stable ABI.
    includes = [find_package_directory("pybind11") / "include", torch / "include"]
    paths: dict[str, list[Path | str]] = {
        "CPLUS_INCLUDE_PATH": [*includes, sysconfig.get_path("include")],
        "LIBRARY_PATH": [torch / "lib"],
    }
    return os.environ | {
        name: os.pathsep.join(map(str, filter(None, [*directories, os.environ.get(name)])))
        for name, directories in paths.items()
    }


class BuildWithNinja(build_ext):
    def build_extensions(self) -> None:
        directory = Path(self.build_temp)
        directory.mkdir(parents=True, exist_ok=True)
        lines = [
            f"builddir = {directory}",
            "rule build",
            "  command = $compiler -Icsrc -MMD -MF $out.d -MT $out -c $flags $in -o $out.o"
            # Linking to libtorch alone reaches libtorch_cuda when the user's torch has it.
            " && $compiler -shared $out.o -o $out -Xlinker --no-as-needed -ltorch",
            "  depfile = $out.d",
        ]
        for extension in self.extensions:
            is_cuda, stem = extension.name.endswith("_cuda"), directory / extension.name
            write_joined_source(extension.sources, Path(f"{stem}.cpp"))
            flags = [NVCC_FLAGS if is_cuda else CXX_FLAGS, *extension.extra_compile_args]
            lines += [
                f"build {stem}.so: build {stem}.cpp",
                f"  compiler = {NVCC if is_cuda else CXX}",
                f"  flags = {' '.join(flags)}",
            ]
        (directory / "build.ninja").write_text("\n".join(lines) + "\n")
        command = ["ninja", "-f", str(directory / "build.ninja")]
        subprocess.run(command, check=True, env=create_environment())
        for extension in self.extensions:
            installed = Path(self.get_ext_fullpath(extension.name))
            installed.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(directory / f"{extension.name}.so", installed)


libraries = [create_extension("_C", ["module.cpp"], f"-O1 -DWITH_CUDA={int(NVCC is not None)}")]
for name, march in INSTRUCTION_SETS.items():
    libraries.append(create_extension(f"_cpu_{name}", ["ops/*/cpu.cpp", "ops/*/kernel.cpp"], march))
if NVCC is not None:
    # It takes longest, so it starts first.
    flags = f"-x cu {get_architecture_flags(NVCC)}"
    libraries.insert(0, create_extension("_cuda", ["ops/*/cuda.cu", "ops/*/kernel.cpp"], flags))

setup(ext_modules=libraries, cmdclass={"build_ext": BuildWithNinja})
