"""OpenAI's HTTP API. See docs/serving.md."""
