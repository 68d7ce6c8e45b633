"""From a batch to the form on the device: lengths, a page table and a slot mapping."""
