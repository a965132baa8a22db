"""The PyTorch runtime. Nothing else imports PyTorch."""
