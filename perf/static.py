"""What can be known of an algorithm's kernels without a GPU. None of it is a speed."""

from typing import Any

import torch

from tokensieve.perf import proof, suite
from tokensieve.perf.proof.targets import TARGETS

TARGET = "sm_90"


def facts(algorithm: str) -> dict[str, Any]:
    with proof.worker(interpreter=False) as compiler, proof.worker(interpreter=True) as interpreter:
        compiled = compiler.submit(compile_workloads, algorithm, TARGET)
        traffic = interpreter.submit(count_bytes, algorithm)
        return {"target": TARGET, "compiled": compiled.result(), "traffic": traffic.result()}


def compile_workloads(algorithm: str, target: str) -> list[dict[str, Any]]:
    """Each workload's launches and allocations, from the public op on uninitialised inputs."""
    from tokensieve.perf.proof.recorder import recording

    definition = suite.load(algorithm)
    fields = ("kernel", "grid", "warps", "registers", "spilled", "shared_bytes")
    results = []
    for workload in definition.workloads:
        arguments = [
            torch.empty_like(a, device="cpu") if torch.is_tensor(a) else a
            for a in workload.make(torch.device("meta"))
        ]
        with recording(target) as record:
            definition.op(*arguments, backend="triton")
        results.append(
            {
                "workload": workload.name,
                "allocated_bytes": record.allocated_bytes,
                "torch_ops": record.torch_ops,
                "launches": [{f: getattr(launch, f) for f in fields} for launch in record.launches],
            }
        )
    return results


def count_bytes(algorithm: str) -> dict[str, Any]:
    """The bytes that the smallest workload's launches ask for, with the target's configs."""
    from tokensieve.perf.proof.interpreter import checked

    definition = suite.load(algorithm)
    workload = definition.workloads[0]
    with checked(TARGETS[TARGET].gpu) as traffic:
        definition.op(*workload.make(torch.device("cpu")), backend="triton")
    return {"workload": workload.name, "launches": [vars(launch) for launch in traffic]}
