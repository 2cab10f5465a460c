"""Looking inside a live process: its stacks, and pdb at its breakpoints. Imported on first use."""
