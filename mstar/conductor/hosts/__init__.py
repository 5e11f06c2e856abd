"""The machines that ranks run on, and the channel between them."""
