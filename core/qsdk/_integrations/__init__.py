"""What qsdk does for other libraries, one module or package for each."""
