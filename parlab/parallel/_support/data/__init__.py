"""What data parallelism, ZeRO and FSDP rest on.

For all three
    runner              calls a strategy at the right moments of a step
    local_weights       a rank's whole weights, shards and master weights
    loading             makes `load_state_dict` reach them
    grouping            which parameters share a bucket
    gradients           packs a bucket's gradients into one buffer
    partial_gradients   finishes the gradients that another strategy left partial
    buffers             gives memory to tensors, and takes it away

For sharded weights
    sharded_weight      the memory of one weight
    backward_order      when backward reaches a unit of FSDP's, and when it has finished with one
    references          whether reading a parameter gives the whole weight or the shard
    freed               turns a read of a freed weight into an error
"""
