"""The allocators: each turns a belief and the next batch into a policy."""
