# Prometheus alert rules. List this file under rule_files.
groups:
  - name: vllm-prefill
    rules:
      - alert: PrefillFellBack
        expr: vllm:prefill_policy_fallbacks_total > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} still serves, but a part of vllm-prefill failed ({{ $labels.cause }}). Its log has the traceback. Restart it to clear this."
      - alert: PrefillTargetsMissed
        expr: |
          sum by (model_name, target) (rate(vllm:prefill_policy_targets_total{class="default", outcome="missed"}[5m]))
            / sum by (model_name, target) (rate(vllm:prefill_policy_targets_total{class="default"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the requests to {{ $labels.model_name }} miss their {{ $labels.target }} target. Add a replica, or raise the target.
      - alert: PrefillRequestsRefused
        expr: sum by (model_name) (rate(vllm:prefill_policy_refusals_total{class="default"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} keeps refusing requests that would be late. Add a replica."
      - alert: PrefillBacklogLong
        expr: vllm:prefill_policy_backlog_seconds > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The prompts waiting on {{ $labels.instance }} need over 30 seconds. Add a replica, or set SHED_LATE=1.
      - alert: PrefillStepsOverTarget
        expr: |
          rate(vllm:prefill_policy_steps_over_target_total[5m])
            / rate(vllm:prefill_policy_timed_steps_total[5m]) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the steps on {{ $labels.instance }} take longer than the target. Its log says why.
      - alert: PrefillLiveProfileRejected
        expr: increase(vllm:prefill_policy_live_changes_total{outcome="rejected"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} did not apply its changed live profile. Its log says why."
