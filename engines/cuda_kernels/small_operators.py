"""The operators that have one kernel and no weights to repack: norms, summaries, hidden states and routing."""

import math
from functools import cached_property

from ..bundle import cuda_nodes, graph_io
from .compiler import Kernel
from .operator import Inputs, Launch, Operator, Shapes, blocks_for, pages_each
from .product import JOB_ROWS

_STATE_THREADS = 256


class Norm(Operator[cuda_nodes.Norm]):
    @cached_property
    def kernels(self) -> list[Kernel]:
        node = self.node
        return [self.kernel("norm.cu", 256, WIDTH=node.width, IS_WIDE=node.is_wide, CHOSEN=node.chosen)]

    def plan(self, given: Inputs) -> tuple[Shapes, Launch]:
        leading = given["picked"].shape if "picked" in given else given.get("shares", given["x"]).shape[:-1]
        shape = (*leading, self.node.width)
        return {"total": shape, "normed": shape}, Launch(self.kernels[0], (math.prod(leading),))


class Summary(Operator[cuda_nodes.Summary]):
    @cached_property
    def kernels(self) -> list[Kernel]:
        at_once = min(blocks_for(self.node.width, 1024), 12)  # logits that a thread reads together
        return [Kernel.of("summary.cu", 1024, WIDTH=self.node.width, TOP=self.node.top, AT_ONCE=at_once)]

    def plan(self, given: Inputs) -> tuple[Shapes, Launch]:
        rows = given["logits"].rows
        vocabulary = given["columns"].shape[0] if "columns" in given else 0
        top = rows, self.node.top
        shapes = {"top_ids": top, "top_logits": top, "sums": (rows,), "logsumexp": (rows,)}
        launch = Launch(self.kernels[0], (rows,), {"vocabulary": vocabulary, "left_out": graph_io.LEFT_OUT})
        return shapes | {"all_logits": (rows, vocabulary)}, launch


class Keep(Operator[cuda_nodes.Keep]):
    @cached_property
    def kernels(self) -> list[Kernel]:
        return [self.kernel("hidden_states.cu", _STATE_THREADS, RECALLS=False)]

    def plan(self, given: Inputs) -> tuple[Shapes, Launch]:
        states = given["states"]
        blocks = states.rows, blocks_for(states.shape[-1], _STATE_THREADS)
        return {"kept": (1,)}, Launch(self.kernels[0], blocks, {"width": states.shape[-1]} | pages_each(given))


class Recall(Operator[cuda_nodes.Recall]):
    @cached_property
    def kernels(self) -> list[Kernel]:
        return [Kernel.of("hidden_states.cu", _STATE_THREADS, RECALLS=True, BFLOAT16=self.node.is_bfloat16)]

    def plan(self, given: Inputs) -> tuple[Shapes, Launch]:
        rows = given["slots"].shape[0] if "slots" in given else given["row_table"].rows
        blocks = rows, blocks_for(self.node.width, _STATE_THREADS)
        return {"states": (1, rows, self.node.width)}, Launch(self.kernels[0], blocks, pages_each(given))


class ExactProduct(Operator[cuda_nodes.ExactProduct]):
    @cached_property
    def kernels(self) -> list[Kernel]:
        return [Kernel.of("exact_product.cu", 512)]

    def plan(self, given: Inputs) -> tuple[Shapes, Launch]:
        x = given["x"]
        inputs, outputs = given["weights"].shape
        launch = Launch(self.kernels[0], (x.rows, blocks_for(outputs, 8)), {"inputs": inputs, "outputs": outputs})
        return {"wide": (*x.shape[:-1], outputs)}, launch


class Route(Operator[cuda_nodes.Route]):
    @cached_property
    def kernels(self) -> list[Kernel]:
        node = self.node
        macros = {"EXPERTS": node.experts, "CHOSEN": node.chosen, "RENORMALIZES": node.renormalizes}
        return [Kernel.of("route.cu", 512, JOB_ROWS=JOB_ROWS, **macros)]

    def plan(self, given: Inputs) -> tuple[Shapes, Launch]:
        logits = given["logits"]
        choices = logits.rows * self.node.chosen
        # Each expert has at most one job that is not full.
        jobs = min(choices, self.node.experts + (choices // JOB_ROWS if logits.rows > JOB_ROWS else 0))
        shapes = {"shares": (*logits.shape[:-1], self.node.chosen), "jobs": (jobs, 1 + JOB_ROWS), "tickets": (choices,)}
        return shapes, Launch(self.kernels[0], (1,), {"rows": logits.rows, "job_count": jobs})
