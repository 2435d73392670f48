"""DeepSeek's Chat Completions API over http.client."""
