"""libamdhip64.so, as MI300Xs. The numbers, offsets and signatures are those of hip_runtime_api.h."""

import ctypes
import re
import threading

from kogc.emulator.memory import Kind
from tests.support.stand_ins.driver import INVALID_DEVICE, INVALID_VALUE, Driver, exported, put_text, require

ELSEWHERE = 0x7F  # a thread starts on a device that is not the card, as if another library had chosen one
MAPPED, COHERENT, UNCACHED = 0x2, 0x40000000, 0x3


class HipRuntime(Driver):
    VENDOR, LIBRARY, SUFFIXES = "amd", "libamdhip64.so", ("hsaco", "hip")
    name, arch, units, shared = "AMD Instinct MI300X", "gfx942:sramecc+:xnack-", 304, 65536
    memory, version = 192 << 30, 60443482

    def __init__(self, **changes):
        super().__init__(**changes)
        self.chosen = {}

    def exports(self):
        return list(self.callbacks)

    def current(self):
        device = self.chosen.get(threading.get_ident(), ELSEWHERE)
        require(device != ELSEWHERE, INVALID_DEVICE, "this thread has not chosen the device")
        return device

    def leaks(self):
        changed = sum(device != ELSEWHERE for device in self.chosen.values())
        return super().leaks() | ({"current devices": changed} if changed else {})

    def static_bytes(self, function):
        assembly = (self.module_of(function).folder / "kernel.s").read_text()
        return int(
            re.search(rf"\.amdhsa_kernel {self.name_of(function)}\s+\.amdhsa_group_segment_fixed_size (\d+)", assembly)[
                1
            ]
        )

    @exported("u")
    def hipInit(self, flags):
        return self.initialise(flags)

    @exported("I")
    def hipRuntimeGetVersion(self, out):
        out[0] = self.version

    @exported("I")
    def hipGetDeviceCount(self, out):
        out[0] = self.count

    @exported("pi")
    def hipGetDevicePropertiesR0600(self, out, device):
        self.check_device(device)
        ctypes.memset(out, 0, 1472)
        put_text(out, self.name)
        ctypes.c_uint64.from_address(out + 288).value = self.memory
        put_text(out + 1160, self.arch)

    @exported("Iii")
    def hipDeviceGetAttribute(self, out, attribute, device):
        self.check_device(device)
        out[0] = {10: self.cooperative, 63: self.units, 74: self.shared}[attribute]

    @exported("I")
    def hipGetDevice(self, out):
        out[0] = self.chosen.get(threading.get_ident(), ELSEWHERE)

    @exported("i")
    def hipSetDevice(self, device):
        if device != ELSEWHERE:
            self.check_device(device)
        self.chosen[threading.get_ident()] = device

    @exported("Pp")
    def hipModuleLoadData(self, out, image):
        self.load_module(out, image)

    @exported("Pps")
    def hipModuleGetFunction(self, out, module, name):
        self.get_function(out, module, name)

    @exported("p")
    def hipModuleUnload(self, module):
        self.destroy(self.modules, module)

    @exported("Ipip")
    def hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, dynamic):
        self.enter()
        out[0] = self.resident if dynamic + self.static_bytes(function) <= self.shared and threads <= 1024 else 0

    @exported("Pu")
    def hipStreamCreateWithFlags(self, out, flags):
        self.create_stream(out, flags)

    @exported("p")
    def hipStreamDestroy(self, stream):
        self.destroy(self.streams, stream)

    @exported("p")
    def hipStreamQuery(self, stream):
        return self.query(stream)

    @exported("p")
    def hipStreamSynchronize(self, stream):
        return self.synchronise(stream)

    @exported("PP")
    def hipMemGetInfo(self, free, total):
        self.memory_info(free, total)

    @exported("Pp")
    def hipMalloc(self, out, size):
        self.allocate(out, size)

    @exported("Ppu")
    def hipExtMallocWithFlags(self, out, size, flags):
        self.allocate(out, size, Kind.UNCACHED if flags == UNCACHED else Kind.DEVICE)

    @exported("Iii")
    def hipDeviceCanAccessPeer(self, out, device, peer):
        out[0] = self.can_reach(device, peer)

    @exported("iu")
    def hipDeviceEnablePeerAccess(self, peer, flags):
        self.enable_peer(peer, flags)

    @exported("")
    def hipGetLastError(self):
        return 0

    @exported("p")
    def hipFree(self, address):
        self.free(address)

    @exported("Ppu")
    def hipHostMalloc(self, out, size, flags):
        require(flags & ~1 == MAPPED | COHERENT, INVALID_VALUE, "host memory must be mapped and coherent")
        self.allocate(out, size, Kind.HOST)

    @exported("Ppu")
    def hipHostGetDevicePointer(self, out, address, flags):
        self.map(out, address, flags)

    @exported("p")
    def hipHostFree(self, address):
        self.free(address, host=True)

    @exported("pppp")
    def hipMemcpyHtoDAsync(self, address, host, size, stream):
        self.enqueue(stream, address, size, lambda: ctypes.memmove(address, host, size))

    @exported("pppp")
    def hipMemcpyDtoDAsync(self, to, source, size, stream):
        self.enqueue(stream, source, size, lambda: None)
        self.enqueue(stream, to, size, lambda: ctypes.memmove(to, source, size))

    @exported("pppp")
    def hipMemcpyDtoHAsync(self, host, address, size, stream):
        self.enqueue(stream, address, size, lambda: ctypes.memmove(host, address, size))

    @exported("pbpp")
    def hipMemsetD8Async(self, address, value, size, stream):
        self.enqueue(stream, address, size, lambda: ctypes.memset(address, value, size))

    @exported("puuuuuuupP")
    def hipModuleLaunchCooperativeKernel(self, function, *arguments):
        *shape, dynamic, stream, parameters = arguments
        require(dynamic == 0, INVALID_VALUE, "the kernel uses no dynamic LDS")
        self.start(function, tuple(shape[:3]), tuple(shape[3:]), 0, self.static_bytes(function), stream, parameters)

    @exported("")
    def hipModuleLaunchKernel(self):
        self.refuse_plain_launch()
