"""Keeps the engine alive when a client leaves part-way through its prompt, with the host tier on.

0.26.0 tries to store the whole prompt, finds blocks for only part of it, and fails an assertion.
"""

from patcher.rewrite.edits import Action, Contains, Edit, Rule

CLASS = "OffloadingConnectorScheduler"
BUILD_JOBS = f"{CLASS}._build_store_jobs"
TAKES_ALL_TOKENS = "num_tokens_after_batch = req.num_tokens"

RULE = Rule(
    name="aborted-offload",
    feature="aborted-offload",
    fixed_in="0.27.0",
    file="distributed/kv_transfer/kv_connector/v1/offloading/scheduler.py",
    edits=(
        Edit(
            Action.INSERT_AFTER,
            BUILD_JOBS,
            TAKES_ALL_TOKENS,
            """
            if req.status.name == "FINISHED_ABORTED":
                num_tokens_after_batch = req.num_computed_tokens
            """,
            when=Contains(CLASS, TAKES_ALL_TOKENS),
            unless=Contains(BUILD_JOBS, "RequestStatus.FINISHED_ABORTED"),
        ),
    ),
)
