# Short prompts pass long ones, in steps sized to serve everyone soonest. Nothing needs setting.
format: 1
prefill_policy: adaptive
