"""Running the forward and backward pass of the user again, for SAM and line searches."""
