"""An HTTP server in OpenAI's protocols. It knows nothing of models, and only queues each call."""
