"""Says how a reply is constrained, and splits it into reasoning, text and tool calls as it is written."""
