"""A prefill node and a decode node, each with the scheduler's half of vLLM's NIXL connector.

The workers' half is played here: a load takes some steps, and then the prefill node is told to
free its blocks. No lease ever expires, so blocks that nobody asks for stay held.
"""

from dataclasses import replace

from vllm.config import KVTransferConfig
from vllm.v1.outputs import KVConnectorOutput

from tests.policy.on_vllm.harness import DENSE, Server


class Node(Server):
    def __init__(self, role, kv_tokens=DENSE.kv_tokens, load_steps=3, **arguments):
        shape = replace(DENSE, kv_tokens=kv_tokens, max_model_len=min(kv_tokens, 131_072))
        transfer = KVTransferConfig(kv_connector="NixlConnector", kv_role=role)
        super().__init__(shape, kv_transfer_config=transfer, **arguments)
        self.load_steps, self.producer, self.blocks = load_steps, None, self.free_blocks()
        # The steps left of each load, those that a decode node has read, and what it must ask.
        self.loads, self.read, self.tickets = {}, set(), {}
        self.first_token_s = {}

    def schedule(self, throttle_prefills=False):
        batch = super().schedule(throttle_prefills)
        for name, load in batch.output.kv_connector_metadata.reqs_to_recv.items():
            if any(load.local_block_ids):
                self.loads[name] = self.load_steps
            else:
                self.producer.read.add(load.remote.request_id)
        landed = {name for name, steps in self.loads.items() if not steps}
        self.loads = {name: steps - 1 for name, steps in self.loads.items() if steps}
        if landed:
            self.producer.read |= landed
        sent, self.read = self.read, set()
        batch.transfers = KVConnectorOutput(finished_sending=sent, finished_recving=landed)
        self.now += 0 if batch.tokens else 0.001
        return batch

    def finish_oldest(self, **output_fields):
        outputs = super().finish_oldest(**output_fields)
        for output in outputs:
            self.first_token_s.setdefault(output.request_id, self.now)
            if output.kv_transfer_params:
                self.tickets[output.request_id] = output.kv_transfer_params
        return outputs

    def prefill(self, name, length, **extra_args):
        """What a router asks of a prefill node."""
        params = {"do_remote_decode": True, "do_remote_prefill": False}
        return self.submit(name, length, 1, extra_args={"kv_transfer_params": params, **extra_args})

    def backlog_s(self):
        return self.policy.gauges()["backlog_seconds"]


class Split:
    def __init__(self, prefill=(), decode=(), **both):
        self.prefill = Node("kv_producer", **both | dict(prefill))
        self.decode = Node("kv_consumer", **both | dict(decode))
        self.decode.producer = self.prefill

    def send(self, names, length, output, **extra_args):
        """Computes the prompts on one node, and hands them all to the other."""
        for name in names:
            self.prefill.prefill(name, length)
        self.prefill.run()
        for name in names:
            ticket = {"kv_transfer_params": self.prefill.tickets[name]}
            self.decode.submit(name, length, output, extra_args=ticket | extra_args)

    def held_blocks(self):
        """On each node, once both have done all they can."""
        self.decode.run()
        for _ in range(self.decode.load_steps + 4):
            self.decode.step()
            self.prefill.step()
        return [node.blocks - node.free_blocks() for node in (self.prefill, self.decode)]
