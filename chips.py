"""The memory, arithmetic and bandwidths of each accelerator, per JAX device. Plans and the MFU metric read them.

The TPUs' rates are those of JAX's tpu_info.py, their memory is what the compiler allows, and their links are from
"How to Scale Your Model". The GPUs' are the makers' figures, without sparsity and with float32 accumulation. The large
ones are the SXM and OAM boards. The L4, T4, A10G and RTX 4090 have no NVLink, so their link is PCIe.
"""

import dataclasses
import re

MIB, GIB = 2**20, 2**30

GPUS_PER_HOST = 8


@dataclasses.dataclass(frozen=True)
class Chip:
    kind: str  # a regular expression for `device.device_kind`
    memory: int  # bytes of HBM
    flops: float  # per second, in bfloat16; or in float16, where the chip has no hardware for bfloat16
    bandwidth: float  # of the HBM, in bytes per second
    link: float  # bytes per second, one way: along one axis of a slice, or to the other GPUs of a host
    network: float  # bytes per second to other slices or hosts; a typical value, since it depends on the data centre
    dimensions: int = 1  # of the grid in which a slice's chips are connected
    cores: int = 1  # what one chip counts for in a slice's name: v5p-8 has four chips, with two cores each
    devices: int = 1  # the JAX devices on one chip
    architecture: str = ""  # of a GPU
    float32_flops: float = 0  # set only for a chip whose tensor cores take nothing but float16

    def emulates(self, dtype: str) -> bool:
        """Returns whether matmuls in `dtype` bypass the tensor cores, and run at `float32_flops`."""
        return bool(self.float32_flops) and dtype != "float16"


TPUS = {
    "v4": Chip("TPU v4", int(30.75 * GIB), 275e12, 1.23e12, 45e9, 6e9, dimensions=3, cores=2),
    "v5e": Chip("TPU v5( lite|e)", int(15.75 * GIB), 197e12, 0.82e12, 50e9, 3e9, dimensions=2),
    "v5p": Chip("TPU v5p?", int(95.0 * GIB), 459e12, 2.46e12, 100e9, 6e9, dimensions=3, cores=2),
    "v6e": Chip("TPU v6( lite|e)", int(31.25 * GIB), 920e12, 1.64e12, 100e9, 12e9, dimensions=2),
    "tpu7x": Chip("TPU7x", int(94.75 * GIB), 1155e12, 3.7e12, 50e9, 6e9, dimensions=3, cores=2, devices=2),
}
GPUS = {
    "a100": Chip("NVIDIA A100.*80GB.*", 80 * GIB, 312e12, 2.039e12, 300e9, 25e9, architecture="sm_80"),
    "a100-40gb": Chip("NVIDIA A100.*40GB.*", 40 * GIB, 312e12, 1.555e12, 300e9, 25e9, architecture="sm_80"),
    "h100": Chip("NVIDIA H100 80GB HBM3", 80 * GIB, 989e12, 3.35e12, 450e9, 50e9, architecture="sm_90"),
    "h200": Chip("NVIDIA H200", 140 * GIB, 989e12, 4.8e12, 450e9, 50e9, architecture="sm_90"),
    "b200": Chip("NVIDIA B200", 179 * GIB, 2250e12, 8e12, 900e9, 50e9, architecture="sm_100"),  # 192 GB
    "l4": Chip("NVIDIA L4", 23034 * MIB, 121e12, 0.3e12, 32e9, 1.5e9, architecture="sm_89"),
    "t4": Chip("(Tesla|NVIDIA) T4", 15 * GIB, 65e12, 0.32e12, 16e9, 1.5e9, architecture="sm_75", float32_flops=8.1e12),
    "a10g": Chip("NVIDIA A10G", 23028 * MIB, 70e12, 0.6e12, 32e9, 1.5e9, architecture="sm_86"),
    "rtx4090": Chip("NVIDIA GeForce RTX 4090", 24564 * MIB, 165e12, 1.008e12, 32e9, 1.5e9, architecture="sm_89"),
    "mi300x": Chip("AMD Instinct MI300X.*", 192 * GIB, 1307e12, 5.3e12, 448e9, 50e9, architecture="gfx942"),
}


def find_chip(device_kind: str) -> Chip | None:
    """Returns the chip for a JAX device's `device_kind`, or None if it is not in the tables."""
    return next((chip for chip in (TPUS | GPUS).values() if re.fullmatch(chip.kind, device_kind)), None)


def peak_flops(device_kind: str) -> float | None:
    """Returns one device's 16-bit FLOP/s, or None for a device that is not in the tables."""
    chip = find_chip(device_kind)
    return chip.flops if chip else None
