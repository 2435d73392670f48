"""The Chat Completions protocol, at DeepSeek and at every other provider."""
