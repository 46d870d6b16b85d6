"""The plan: every choice that shapes a kernel, made once, with its reason."""
