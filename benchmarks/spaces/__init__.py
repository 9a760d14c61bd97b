"""How well the allocators choose."""
