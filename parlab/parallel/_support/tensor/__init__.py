"""Tensor-parallel plans: reading them, completing them and trying them, before any rank starts.

resolve    from the plan that was given, or from none, to the plan that the ranks apply. Begin here
plan       which modules a plan names, and which slice of each goes to which rank
foreign    plans in the styles of Hugging Face's transformers
infer      what can be split, going by a model's structure
search     how one region, such as an attention, can be split
trial      runs a plan in one process, as each rank would
exact      adapts a plan to adapters, hooks and computed weights
kinds      whether a module is a linear layer, an embedding or an adapter
counts     a module's numbers about its own size, such as its heads
region     on the ranks, what the layers between a column and a row share
"""
