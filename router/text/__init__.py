"""Between text and tokens: the tokenizer, chat templates, stop strings, reasoning and tool calls.

Nothing here knows of HTTP or of the cluster.
"""
