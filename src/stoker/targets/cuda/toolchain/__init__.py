"""All that touches Triton's insides: the processes that compile, and the edits of their PTX."""
