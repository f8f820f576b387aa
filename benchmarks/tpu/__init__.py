"""What can be measured about the TPU kernel, with a TPU and without one."""
