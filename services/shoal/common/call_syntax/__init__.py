"""The notations other than JSON in which models write the arguments of a tool call.

Two services need them. The tokenizer reads a model's arguments into JSON as they stream, and writes earlier
calls back. The worker makes a grammar of them, and reads a strict tool's arguments in order to check them.
"""
