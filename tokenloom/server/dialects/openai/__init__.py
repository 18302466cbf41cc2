"""OpenAI's completions, chat completions and models, and vLLM's tokenizer routes."""
