"""`--engine vllm`. Start at `runner`. vLLM runs in a child process for each GPU, and only `rank` imports it."""
