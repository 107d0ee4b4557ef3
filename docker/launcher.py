#!/usr/bin/env python3
"""The image's `vllm-prefill` command."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Appended, so that the base's packages win. PYTHONPATH would be inherited by vLLM.
    sys.path.append(str(Path(__file__).resolve().parents[1] / "lib"))

    from patcher.cli.main import main

    sys.exit(main())
