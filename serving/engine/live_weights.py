"""A trainer's weights as an engine's. They go from device to device, and never through the host."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ...layers.architecture import Architecture
from ...layers.decoder import Decoder
from ...layers.dense import LeftOperand
from ...layers.lora import Adapted
from ...layers.parameters import Params, specs
from ...layers.quantized import Quantized, QuantizedLeftOperand
from ...layers.token_rows import TokenRows
from ...layers.weight import materialize
from ...layers.weight_plan import WeightPlan
from ...sharding import MESH_AXES, Layout
from ...weights.sources import ModelSource
from .weights import for_decoding


class LiveWeights:
    """`EngineWeights`. Each host has an engine on `tensor` of its own devices, and all hosts must load together.

    An adapter is merged as it loads, unless its base is quantized.
    """

    def __init__(self, arch: Architecture, weight_plan: WeightPlan, trainer: Layout, tensor: int):
        self.formats, self.numbers, self._weight_plan, self._specs = (
            weight_plan.quantized,
            {"": 0},
            weight_plan,
            specs(Decoder(arch)),
        )
        self.adapters: dict[str, ModelSource] = {}
        self._params: Params = {}
        self._programs: dict[Any, Any] = {}

        def mesh(devices: Any) -> Mesh:
            grid = np.reshape(devices, (-1, *[1] * (len(MESH_AXES) - 2), tensor))
            return Mesh(grid, MESH_AXES, axis_types=trainer.mesh.axis_types)

        # A program keeps the trainer's order of devices, in which neighbours may be on different hosts.
        devices = list(trainer.mesh.devices.flat)
        self._meshes = mesh(devices), mesh(sorted(devices, key=lambda device: device.process_index))
        own = [device for device in devices if device.process_index == jax.process_index()]
        self.layout = Layout(
            mesh(own[:tensor]), trainer.platform, architecture=trainer.architecture, emulated=trainer.emulated
        )

    def follow(self, params: Params) -> None:
        """These are what `load` reads from now on; {} lets go of them."""
        self._params = self._weight_plan.assemble(params) if params else {}

    def load(self, like: Params, layout: Layout, dtype: jnp.dtype, layers: range | None = None) -> Params:
        held, first = {name: self._params[name] for name in like}, layers.start if layers else 0
        if (key := (tuple(like), len(layers or ()))) not in self._programs:
            arrange = functools.partial(self._arrange, like, key[1])
            split = {name: _split(each, like[name]) for name, each in jax.eval_shape(arrange, held, first).items()}
            self._programs[key] = jax.jit(arrange, out_shardings=_on(self._meshes[0], split)), split
        program, split = self._programs[key]
        copies = program(held, first)
        if self._meshes[0] != self._meshes[1]:
            copies = jax.device_put(copies, _on(self._meshes[1], split))
        return jax.tree.map(_own_copy, copies, _on(layout.mesh, split))

    def _arrange(self, like: Params, count: int, held: Params, first: jax.Array) -> Params:
        def one(name: str, weight: Any) -> Any:
            if isinstance(like[name], Quantized) and isinstance(weight, Adapted):
                return dataclasses.replace(weight, base=one(name, weight.base), dropout=0.0)
            if isinstance(like[name], Quantized) and isinstance(weight, TokenRows):
                return dataclasses.replace(weight, base=one(name, weight.base))
            if isinstance(like[name], Quantized):
                weight = dataclasses.replace(like[name], parts=weight.parts)
            else:
                weight = materialize(weight).astype(like[name].dtype)
            return for_decoding(weight, name, self._specs[name], self.layout)

        held = jax.tree.map(lambda each: jax.lax.dynamic_slice_in_dim(each, first, count), held) if count else held
        return {name: one(name, weight) for name, weight in held.items()}


def _split(weight: Any, like: Any) -> Any:
    """A partition spec for each of the weight's arrays."""
    if isinstance(weight, Adapted):
        return dataclasses.replace(weight, base=_split(weight.base, like), a=jax.P(), b=jax.P())  # type: ignore[arg-type]
    if isinstance(weight, TokenRows):
        return dataclasses.replace(weight, base=_split(weight.base, like), values=jax.P())  # type: ignore[arg-type]
    if isinstance(weight, LeftOperand):
        return LeftOperand(like.sharding.spec)
    if isinstance(weight, QuantizedLeftOperand):
        return jax.tree.map(lambda _: jax.P(), weight)
    return jax.tree.map(lambda each: each.sharding.spec, like)


def _on(mesh: Mesh, split: Any) -> Any:
    return jax.tree.map(functools.partial(NamedSharding, mesh), split)


def _own_copy(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    shards = [shard.data for shard in array.addressable_shards if shard.device in sharding.device_set]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)
