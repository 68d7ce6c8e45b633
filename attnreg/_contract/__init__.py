"""What a backend sees and implements."""
