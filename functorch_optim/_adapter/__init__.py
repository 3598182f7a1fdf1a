"""Any chain as a `torch.optim.Optimizer`."""
