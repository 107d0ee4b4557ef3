"""Traces: reading, generating, describing, and turning them into token prompts."""

from patcher.lab.workload.closed_loop import Sender
from patcher.lab.workload.load import load_trace
from patcher.lab.workload.prompts import PromptBuilder
from patcher.lab.workload.trace import Request, Trace

__all__ = ["PromptBuilder", "Request", "Sender", "Trace", "load_trace"]
