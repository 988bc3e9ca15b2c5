"""Splitting a model that keeps its own forward into stages.

cut             where the boundaries lie, what crosses them, and which weights each stage holds
survey          finds the cut by watching one forward pass
provenance      what each tensor of that pass was computed from
trial           runs the stages in one process, and compares them with the whole model
replica         the copy of the model that the survey and the trial use
forward_stage   one stage, as a rank runs it
no_gradient     tells the stage before that an output got no gradient
"""
