"""How models spell reasoning and tool calls. One description drives the prompt, the grammar and the parser."""
