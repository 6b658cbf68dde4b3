"""Lets vLLM 0.32 return the experts' routing on a CPU. Run as a script, this is the `vllm` command.

vLLM captures routing only in its newer model runner, which needs Triton. The CPU build has no Triton, so it
uses the older runner. `RoutingWorker` makes the few calls that the newer one would make. The capture, the
cache of routings, the scheduler's part and the reply are vLLM's own.
"""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from vllm.config import VllmConfig

_verify_compatibility = VllmConfig._verify_aux_output_compatibility


def _verify_all_but_the_runner(config):
    with patch.object(VllmConfig, "use_v2_model_runner", True):
        _verify_compatibility(config)


VllmConfig._verify_aux_output_compatibility = _verify_all_but_the_runner


class RoutingWorker:
    """This is mixed into the CPU's worker."""

    _connector = None

    def initialize_from_config(self, kv_cache_config):
        from vllm.distributed.aux_output_connector.worker import get_aux_output_connector

        super().initialize_from_config(kv_cache_config)
        if self.vllm_config.aux_output_config.enabled:
            self._connector = get_aux_output_connector(self.get_model(), self.vllm_config, kv_cache_config)

    def execute_model(self, scheduler_output):
        if self._connector:
            self._connector.begin_step(scheduler_output.aux_output_connector_metadata)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output):
        if not self._connector:
            return super().sample_tokens(grammar_output)

        runner = self.model_runner
        batch = SimpleNamespace(
            req_ids=runner.input_batch.req_ids,
            query_start_loc_np=runner.query_start_loc.np.copy(),
            num_computed_tokens_np=runner.input_batch.num_computed_tokens_cpu[
                : runner.input_batch.num_reqs
            ].copy(),
        )
        pending = self._connector.prepare_output(batch)
        output = super().sample_tokens(grammar_output)
        sampled_counts = np.array([len(tokens) for tokens in output.sampled_token_ids])
        pending.enqueue_cpu_copy(sampled_counts, num_rejected=np.zeros_like(sampled_counts))
        output.aux_output_connector_output = pending.process_output()
        return output


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.argv[0] = "vllm"  # Its complaints about options start with this name.
    sys.exit(main())
