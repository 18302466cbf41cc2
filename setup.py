"""The C kernels. They are optional: where they do not build, the torch reference serves."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "tokenloom.kernels.cpu._kernels",
    sources=sorted(glob("tokenloom/kernels/cpu/*.c")),
    depends=sorted(glob("tokenloom/kernels/cpu/*.h")),
    # No -march: the instruction set is chosen at run time. No contraction: inlining must not change a sum.
    extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,
)

setup(ext_modules=[kernels])
