"""A KV cache pool that vLLM engines share."""
