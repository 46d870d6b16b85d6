"""Facts about a kernel that passes and the code generator rely on. None of them changes it."""
