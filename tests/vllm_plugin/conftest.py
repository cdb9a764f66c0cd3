"""These tests need the real vLLM, in the environment that `make test-vllm` makes."""

import os

from vllm_plugin.server import ENVIRONMENT

os.environ.update(ENVIRONMENT)  # before vLLM chooses its platform
