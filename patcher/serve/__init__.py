"""What `vllm-prefill serve` needs: profiles, precedence, and the command that it runs."""
