"""The coordinate check: whether a step does as much to a wider or deeper model as to a small one."""
