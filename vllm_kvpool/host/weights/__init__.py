"""Which weights a rank computes with. docs/tutorials/reinforcement-learning.md is the guide.

named.py     what the ranks say of their weights
live.py      digests the tensors of the model
peers.py     adds the data-parallel engines whose experts this one uses
adapters.py  digests each LoRA adapter as it is loaded
core.py      what the pool does to the engine core when the weights change
"""
