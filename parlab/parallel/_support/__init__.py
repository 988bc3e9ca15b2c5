"""What makes the strategies robust. A learner need not read any of it.

`data/`, `tensor/`, `pipeline/` and `checkpoint/` each serve one part of the textbook. These files serve several:

    shard, weights             which piece of the whole a parameter is; weights going into a rank and out of it
    exact_buffer               buffers that stay exact under mixed precision
    calls, nested              calling a model on a batch; finding the tensors in what it returns
    block_calls, block_names   stepping in when a model calls its blocks; naming them on the timeline
    stand_ins                  trying a model on a few samples without changing it

These serve one module each:

    attention_kernel           ring attention
    rerun                      recomputation
"""
