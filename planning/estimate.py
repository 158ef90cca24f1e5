"""A step's memory and time from shapes alone: the roofline of every plan, all of a GPU's plan, and autofit's ranking.

The time is a lower bound, in which arithmetic, HBM and links each run at their peak rate.
"""

import dataclasses
import math
from typing import NamedTuple

from ..sharding import MESH_AXES, Layout, bytes_per_device
from ..training import memory
from ..training.program import Program
from ..training.replicas import Replicas
from ..training.reporting import flops
from .topologies import Topology

HOST_LINK = 16e9  # bytes per second between a device and its host's memory, over PCIe
HIDDEN = ("weights", "gradients", "context", "offloaded activations")  # traffic that can run beside the arithmetic


class Traffic(NamedTuple):
    bytes: float  # that one device sends in a step
    seconds: float


@dataclasses.dataclass(frozen=True)
class Estimate:
    microbatches: int
    tokens: int  # of a piece of a row, with padding
    device: dict[str, int]  # bytes by kind, at the peak
    host: dict[str, int]  # the same for what one device offloads
    compute_seconds: float
    hbm_seconds: float
    traffic: dict[str, Traffic]  # by cause

    @property
    def peak(self) -> int:
        return sum(self.device.values())

    @property
    def link_seconds(self) -> float:
        return sum(each.seconds for each in self.traffic.values())

    @property
    def seconds(self) -> float:
        hidden = sum(each.seconds for cause, each in self.traffic.items() if cause in HIDDEN)
        return max(self.compute_seconds, self.hbm_seconds, hidden) + (self.link_seconds - hidden)


class Estimator:
    """For one model on one mesh. What depends on neither remat nor the microbatch's size is worked out once."""

    def __init__(self, program: Program, topology: Topology, length: int):
        self.topology, self.length = topology, length
        self.layout, self.arch = program.layout, program.policy.model.arch
        self.width = program.context.dtype.itemsize
        self.resident = memory.resident(program)
        self.offloaded = bytes_per_device(program.abstract_state.optimizer) - self.resident["optimizer"]
        self.forward = flops.forward(program.policy.model, length)
        self.reference_flops = flops.reference_flops(program, length)
        self.products = 2 if program.policy.weight_plan.lora else 3  # a frozen matrix needs no gradient
        self.stages = self.layout.shards("layers")

        # The bytes of the matrices as a device multiplies by them: whole along `embed`, and in the compute dtype.
        self.layers = self.ends = 0.0
        self.gathers: dict[tuple[bool, tuple[str, ...]], float] = {}  # by whether in a layer, and the mesh axes
        self.trained: dict[tuple[bool, tuple[str, ...]], float] = {}  # the part of those that has a gradient
        weight_plan = program.policy.weight_plan
        for name, spec in weight_plan.specs(program.policy.model).items():
            packed = weight_plan.quantized.get(name)
            width = packed.bits / 8 + 4 / packed.block if packed else self.width
            split = [names or () for names in self.layout.spec(spec.shape, spec.axes)]
            split = [(names,) if isinstance(names, str) else names for names in split]
            over = next((names for names, axis in zip(split, spec.axes, strict=False) if axis == "embed"), ())
            size = width * math.prod(spec.shape) * self._size(over) / self._size(sum(split, ()))
            in_layer = name.startswith("blocks.")
            self.layers, self.ends = self.layers + in_layer * size, self.ends + (not in_layer) * size
            self.gathers[in_layer, over] = self.gathers.get((in_layer, over), 0) + size
            self.trained[in_layer, over] = self.trained.get((in_layer, over), 0) + size * (
                name not in weight_plan.frozen
            )

    def __call__(self, program: Program) -> Estimate:
        """The worst case, in which every sequence has `length` tokens and nothing is shared."""
        packer, context, tokens = (
            program.batch_format.packer,
            program.context,
            program.batch_format.worst_shape().tokens,
        )
        examples = packer.rows * (packer.row_tokens // self.length) // program.objective.sequences
        microbatches = math.ceil(program.batch_format.batch_size / examples)
        turns = microbatches * (context.pipeline_rows + self.stages - 1)  # an idle stage works too
        saved = memory.saved_activations(program, tokens) * (2 if context.remat == "none" else 1)

        # Passes over the layers' weights: forward, backward, recomputation, and the reference's.
        recomputes = context.remat in ("full", "keep_attention")
        passes = 2 + recomputes + bool(self.reference_flops)
        dense, attention, head = self.forward
        # Attention's backward pass and the head's always compute their logits again.
        in_layers = (self.products + recomputes) * dense + (3.5 + (context.remat == "full")) * attention
        work = (
            turns * (in_layers + self.reference_flops)
            + microbatches * context.pipeline_rows * (self.products + 1) * head
        )
        work *= tokens / self.length / self.stages / self.layout.shards("heads")
        products = turns * tokens * self.arch.num_layers / self.stages * memory.layer_products(program) * self.width
        moved = (passes + 1) * (turns * self.layers + microbatches * self.ends + 2 * products)
        moved += 2 * (microbatches * self.resident["gradients"] + sum(self.resident.values()))

        traffic = self._traffic(program, microbatches, turns, tokens, passes)
        host = {"optimizer": self.offloaded, "activations": saved if context.offload else 0}
        for cause, size in (("optimizer", host["optimizer"]), ("activations", microbatches * host["activations"])):
            traffic[f"offloaded {cause}"] = Traffic(2 * size, 2 * size / HOST_LINK)
        temporaries = saved - host["activations"] + self._working_set(program, tokens)
        if (
            (second := program.reference)
            and second.model.arch.body != self.arch.body
            and not program.precomputes_reference
        ):
            # A teacher runs first, and may need more for a layer and the next one's weights than all of the student.
            theirs, split = second.model.arch, self.layout.shards("mlp")
            weights = flops.forward(second.model, 1).dense / theirs.num_layers / split
            temporaries = max(
                temporaries,
                int(self.width * (weights + tokens * (3 * theirs.mlp_size / split + 6 * theirs.hidden_size))),
            )
        return Estimate(
            microbatches,
            tokens,
            self.resident | {"activations and temporaries": temporaries},
            {kind: size for kind, size in host.items() if size},
            work / self.topology.chip.flops * self.width / 2,
            moved / self.topology.chip.bandwidth,
            {cause: each for cause, each in traffic.items() if each.bytes},
        )

    def _working_set(self, program: Program, tokens: int) -> int:
        """One layer's backward pass or the head's, whichever is larger."""
        arch, context = self.arch, program.context
        stream = tokens * arch.hidden_size * self.width
        # A layer's products and their gradients; its weights, the next layer's on their way, and their gradient.
        share = min(context.mlp_chunk or tokens, tokens) / tokens
        layer = 2 * share * tokens * memory.layer_products(program) * self.width + 6 * stream
        layer += 3 * self.layers * self.stages / arch.num_layers
        if arch.experts and (owners := self.layout.shards("experts")) > 1:  # room for every token that could come
            most = owners * tokens * share * min(arch.experts.active, arch.experts.count // owners)
            layer += most * (2 * arch.hidden_size + 4 * arch.experts.size / self.layout.shards("mlp")) * self.width
        logits = tokens * min(context.head_chunk, arch.vocab_size) * 4
        return int(max(layer, context.pipeline_rows * (2 * logits + 10 * stream) + self.ends / 2))

    def _traffic(self, program: Program, microbatches: int, turns: int, tokens: int, passes: int) -> dict[str, Traffic]:
        arch, layout = self.arch, self.layout
        replicas, layers = Replicas(layout), turns * arch.num_layers / self.stages
        batch = replicas.inner_layout.mesh_axes("batch")
        stream = tokens * arch.hidden_size * self.width
        keys = 2 * tokens * program.context.kv_heads(arch) * arch.head_dim * self.width / layout.shards("heads")
        forwards = 1 + (program.context.remat == "full") + bool(self.reference_flops)
        ring = layout.shards("length")

        # Each is a cause, the mesh axes, and the bytes of an array that is gathered or scattered over them.
        items = [
            ("tensor", layout.mesh_axes("heads"), layers * passes * 4 * stream),  # two all-reduces a layer
            ("context", layout.mesh_axes("length"), layers * (forwards + 3) * keys * ring),  # with float32 gradients
            ("stage", layout.mesh_axes("layers"), turns * 2 * stream + microbatches * 4 * stream * self.stages),
            ("replicas", replicas.axes, 2 * self.resident["gradients"]),  # one all-reduce, after the last microbatch
        ]
        if arch.experts:
            items.append(("expert", layout.mesh_axes("experts"), layers * passes * 2 * arch.experts.active * stream))
        for (in_layer, over), size in self.gathers.items():
            times = turns if in_layer else microbatches
            # Layers' experts differ along their own axis; a replica's other copies are summed with an all-reduce.
            apart = layout.mesh_axes("experts") if in_layer else ()
            copies = tuple(name for name in batch if name not in over + apart)
            items.append(("weights", over, times * (2 + bool(self.reference_flops)) * size))
            size = self.trained[in_layer, over]
            items += [("gradients", over, times * size), ("gradients", copies, times * 2 * size / self._size(over))]

        traffic: dict[str, Traffic] = {}
        for cause, axes, size in items:
            sent, before = size * (1 - 1 / self._size(axes)), traffic.get(cause, Traffic(0, 0))
            seconds = sent and sent / _rate(layout, self.topology, axes)
            traffic[cause] = Traffic(before.bytes + sent, before.seconds + seconds)
        return traffic

    def _size(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.layout.mesh.shape[name] for name in axes)


def _rate(layout: Layout, topology: Topology, axes: tuple[str, ...]) -> float:
    """Bytes per second that a device sends in a collective over the mesh `axes`."""
    chip, shape = topology.chip, layout.mesh.shape
    near, room = 1, topology.island  # the last mesh axes lie within an island
    for name in reversed(MESH_AXES):
        within = math.gcd(shape[name], room) if layout.mesh.size > topology.island else shape[name]
        near, room = near * (within if name in axes else 1), max(room // within, 1)
    links = chip.link * min(chip.dimensions, max(math.log2(near), 1))  # a larger group spans more axes of the grid
    return links if near == math.prod(shape[name] for name in axes) else min(links, near * chip.network)
