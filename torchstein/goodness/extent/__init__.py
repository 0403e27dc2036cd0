"""How wrong a model is: bounds on its errors, the loss that they cause, and each term's size."""
