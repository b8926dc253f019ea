"""What qsdk does for diffusers."""
