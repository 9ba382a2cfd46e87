"""Strict stand-ins for the vendors' driver libraries, on top of the emulator.

The bindings keep the first library that they find, so a process installs at most one for each vendor, before any call.
"""

from tests.support.stand_ins.cuda_driver import CudaDriver
from tests.support.stand_ins.hip_runtime import HipRuntime


def install(vendor, folder, **changes):
    """Build the vendor's library in a folder and load it. Changes replace facts about the card."""
    driver = {"nvidia": CudaDriver, "amd": HipRuntime}[vendor](**changes)
    driver.load(folder)
    return driver
