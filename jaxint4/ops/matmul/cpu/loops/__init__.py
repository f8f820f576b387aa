"""The inner loops, of which `plan` picks one."""
