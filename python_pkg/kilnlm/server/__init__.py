"""OpenAI's HTTP API over a loaded model. docs/server.md describes it."""
