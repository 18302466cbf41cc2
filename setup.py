"""The C kernels. They are optional: where they do not build, the torch reference serves."""

from setuptools import setup

setup()
