"""OpenAI's chat completions and text completions, with vLLM's extra fields."""
