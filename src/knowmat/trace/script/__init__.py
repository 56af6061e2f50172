"""A forward pass as steps that can run again, on other numbers and without the model."""
