"""An AMD GPU, through the HIP runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Self

from hip import hip

from kogc.base.errors import KogcError
from kogc.runtime.card import WITHOUT_A_GPU, Card
from kogc.runtime.device import Entry
from kogc.runtime.gpu import LESS_MEMORY, Gpu

_DYNAMIC_LDS = 0  # the code object declares all that it uses
_UNCACHED = 0x3  # hipDeviceMallocUncached, which the bindings do not export


def _checked(name: str, status: Any) -> None:
    if status == hip.hipError_t.hipErrorOutOfMemory:
        raise KogcError(f"out of memory in {name}; {LESS_MEMORY}")
    if status != hip.hipError_t.hipSuccess:
        raise KogcError(f"{name} gave {status.name}")


def _call(name: str, *arguments: object) -> Any:
    """The call's first output, if it has any."""
    try:
        status, *outputs = getattr(hip, name)(*arguments)
    except RuntimeError:  # the bindings look each function up when it is first called
        raise KogcError(f"this HIP runtime lacks {name}; update ROCm") from None
    _checked(name, status)
    return outputs[0] if outputs else None


def cards() -> list[Card]:
    """The visible GPUs, of which there is at least one."""
    try:
        (status,) = hip.hipInit(0)
    except (RuntimeError, OSError) as error:
        if "libamdhip64.so: cannot open" not in str(error):  # it is there, but something that it needs is not
            raise KogcError(f"ROCm's HIP runtime does not load ({error}); repair it, or {WITHOUT_A_GPU}") from None
        raise KogcError(
            f"no AMD driver was found (ROCm's libamdhip64.so); set ROCM_PATH if it is installed, or {WITHOUT_A_GPU}"
        ) from None
    count = 0
    if status == hip.hipError_t.hipSuccess:
        status, count = hip.hipGetDeviceCount()
    if status != hip.hipError_t.hipSuccess or not count:
        raise KogcError(
            f"the AMD driver finds no usable GPU ({status.name}); "
            f"check rocminfo, access to /dev/kfd and HIP_VISIBLE_DEVICES, or {WITHOUT_A_GPU}"
        )
    return [_card(index, count) for index in range(count)]


def _card(index: int, count: int) -> Card:
    properties, version = _call("hipGetDeviceProperties", index), _call("hipRuntimeGetVersion")

    def attribute(name: str) -> int:
        which = getattr(hip.hipDeviceAttribute_t, f"hipDeviceAttribute{name}")
        return int(_call("hipDeviceGetAttribute", which, index))

    return Card(
        vendor="amd",
        index=index,
        name=_text(properties.name) or "unnamed",
        arch=_text(properties.gcnArchName).split(":")[0],  # the kernel suits any setting of the features that follow
        units=attribute("MultiprocessorCount"),
        shared_bytes=attribute("MaxSharedMemoryPerBlock"),
        memory_bytes=properties.totalGlobalMem,
        cooperative=bool(attribute("CooperativeLaunch")),
        driver=f"HIP {version // 10_000_000}.{version // 100_000 % 100}",
        peers=frozenset(
            peer for peer in range(count) if peer != index and _call("hipDeviceCanAccessPeer", index, peer)
        ),
    )


def _text(field: str | bytes) -> str:
    """Which of the two it is depends on the bindings' release."""
    return field if isinstance(field, str) else field.split(b"\0")[0].decode(errors="replace")


class AmdGpu(Gpu):
    def _attach(self) -> None:
        """HIP has no context to hold."""

    def _detach(self) -> None:
        """Nor one to give up."""

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        before = _call("hipGetDevice")
        _call("hipSetDevice", self.card.index)
        try:
            yield
        finally:
            _call("hipSetDevice", before)

    def _load(self) -> None:
        module = _call("hipModuleLoadData", self._image)
        self._handles.append(lambda: _call("hipModuleUnload", module))
        self._functions = {
            each: _call("hipModuleGetFunction", module, each.name.encode()) for each in self.program.entries
        }
        self._stream = _call("hipStreamCreateWithFlags", hip.hipStreamNonBlocking)
        self._handles.append(lambda: _call("hipStreamDestroy", self._stream))

    def _blocks_per_unit(self, entry: Entry) -> int:
        block = entry.threads, _DYNAMIC_LDS
        return int(_call("hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", self._functions[entry], *block))

    def _free_bytes(self) -> int:
        return int(_call("hipMemGetInfo"))

    def _allocate_device(self, size: int) -> int:
        return int(_call("hipMalloc", size))

    def _allocate_peer_buffer(self, size: int) -> int:
        """Ordinary memory is coherent only within the GPU: a poll could find a stale line in L2 for ever."""
        return int(_call("hipExtMallocWithFlags", size, _UNCACHED))

    def _enable_peer(self, peer: Self) -> None:
        (status,) = hip.hipDeviceEnablePeerAccess(peer.card.index, 0)
        if status == hip.hipError_t.hipErrorPeerAccessAlreadyEnabled:
            hip.hipGetLastError()  # or the thread's next library would take it for its own
        else:
            _checked("hipDeviceEnablePeerAccess", status)

    def _free_device(self, address: int) -> None:
        _call("hipFree", address)

    def _allocate_host(self, size: int) -> int:
        # Without the second flag, the environment decides whether the host sees writes before the kernel ends.
        return int(_call("hipHostMalloc", size, hip.hipHostMallocMapped | hip.hipHostMallocCoherent))

    def _map(self, host: int) -> int:
        return int(_call("hipHostGetDevicePointer", host, 0))

    def _free_host(self, host: int) -> None:
        _call("hipHostFree", host)

    def _upload(self, address: int, host: int, size: int) -> None:
        _call("hipMemcpyHtoDAsync", address, host, size, self._stream)

    def _download(self, host: int, address: int, size: int) -> None:
        _call("hipMemcpyDtoHAsync", host, address, size, self._stream)

    def _copy(self, to: int, source: int, size: int) -> None:
        _call("hipMemcpyDtoDAsync", to, source, size, self._stream)

    def _clear(self, address: int, size: int) -> None:
        _call("hipMemsetD8Async", address, 0, size, self._stream)

    def _start(self, entry: Entry, arguments: int) -> None:
        shape = self.program.target.blocks, 1, 1, entry.threads, 1, 1
        _call("hipModuleLaunchCooperativeKernel", self._functions[entry], *shape, _DYNAMIC_LDS, self._stream, arguments)

    def _idle(self) -> bool:
        (status,) = hip.hipStreamQuery(self._stream)
        if status == hip.hipError_t.hipErrorNotReady:
            return False
        _checked("hipStreamQuery", status)
        return True

    def _synchronise(self) -> None:
        _call("hipStreamSynchronize", self._stream)
