"""What `parallel/checkpoint.py` rests on.

boxes             writes and reads each rank's boxes of a tensor, through torch.distributed.checkpoint
optimizer_state   takes an optimizer's state apart, and puts it together under any layout
together          makes one rank's failure every rank's
"""
